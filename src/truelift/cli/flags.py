"""The groups of flags that commands share, and the library objects that they stand for."""

import csv
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import truelift as tl
from truelift.feedback import InputError
from truelift.files import refuse_overwrite

if TYPE_CHECKING:
    from truelift.economics import Incentive
    from truelift.models.method import Method
    from truelift.models.model import Model


def flag(metavar: str, help: str, *names: str) -> object:
    return Option(*names, metavar=metavar, help=help, show_default=False)


Log = Annotated[str, Argument(metavar="LOG", help="The past campaign: a file, folder, glob or database URL.")]
Audience = Annotated[str, Argument(metavar="AUDIENCE", help="The rows to choose from.")]
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file written by fit or run.")]
Replacing = Annotated[bool, Option("--replace", help="Replace a database table that exists.")]
Seed = Annotated[int, flag("N", "The same seed gives the same result.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Currency = Annotated[str, flag("$|EUR", "Shown with amounts of money.")]
Detail = Annotated[bool, Option("--detail", help="Print the analyst's tables too.")]
Texts = list[str] | None
Arguments = dict[str, Any]  # Keywords on their way to the library, which checks them.
Offers = Annotated[Texts, flag("VALUE", "Use only this offer or dose. Repeatable.")]
Reuse = Annotated[Path | None, flag("FILE", "Reuse a fitted model.")]
AcceptShift = Annotated[bool, Option("--accept-shift", help="Go on with an audience that looks broken.")]
AudienceAsOf = Annotated[str | None, flag("COL|DATE", "The audience's own --as-of.")]


def number(text: str, name: str) -> float:
    """A flag's value: `0.3` and `30%` are the same."""
    try:
        if re.fullmatch(r"[1-9]\d{0,2}\.\d00", text.strip()):  # Three thousand, or three?
            raise ValueError
        return float(text.strip().removesuffix("%")) / (100 if text.strip().endswith("%") else 1)
    except ValueError:
        hint = " For money, use --spend." if name == "--budget" else ""
        raise InputError(f"{name} must be a plain number, such as 2500 or 0.5; got {text!r}.{hint}") from None


def numbers(**texts: str | None) -> Arguments:
    """The values of those flags that were given."""
    given = {name: text for name, text in texts.items() if text is not None}
    return {name: number(text, f"--{name.replace('_', '-')}") for name, text in given.items()}


def names(*texts: str | None) -> list[str]:
    """The names in some comma-separated lists."""
    fields = next(csv.reader([",".join(filter(None, texts))]), [])
    return [name.strip() for name in fields if name.strip()]


def destination(out: str, replacing: bool, *inputs: str | Path | None) -> str:
    """Where a table is to go, checked before any long work."""
    from truelift.tables.writing import check_output

    refuse_overwrite([out], inputs)
    check_output(out := tl.Replace(out) if replacing else out)
    return out


@dataclass
class OutTable:
    out: Annotated[str, flag("FILE", "A .csv, .tsv, .csv.gz, .parquet or .xlsx file, or a database URL.")]
    replace: Replacing = False

    def checked(self, *inputs: str | Path | None) -> str:
        return destination(self.out, self.replace, *inputs)


def number_or_column(text: str, shares: bool = False) -> float | str:
    try:
        return number(text, "") if shares else float(text)
    except ValueError:
        return text


def per_offer(texts: Texts, name: str, *, shares: bool = False) -> Any:
    """One amount, or `ARM=AMOUNT` once for each offer. An amount is a number or a column."""
    pairs = [text.rpartition("=") for text in texts or ()]
    found = {arm: number_or_column(amount, shares) for arm, _, amount in pairs}
    if len(found) < len(pairs) or ("" in found and len(found) > 1):
        raise InputError(f"Give {name} once, or as ARM=AMOUNT once for each offer.")
    return found.get("", found or None)


def by_name(texts: Texts, name: str, noun: str = "COL") -> dict[str, float]:
    pairs = [text.rpartition("=") for text in texts or ()]
    named = {key.strip() for key, equals, amount in pairs if equals and "%" not in amount}
    if len(named) < len(pairs):
        raise InputError(f"Give {name} as {noun}=NUMBER, once for each. It is not a share.")
    return {key.strip(): number(amount, name) for key, _, amount in pairs}


@dataclass
class FileFlags:
    encoding: Annotated[str | None, flag("NAME", "The text's encoding, if it is not found.")] = None
    separator: Annotated[str | None, flag("CHAR", "The character between fields, if it is not found.")] = None
    decimal: Annotated[str | None, flag(".|,", "The decimal mark, where numbers are ambiguous.")] = None
    date_order: Annotated[str | None, flag("dmy|mdy", "Where dates are ambiguous.")] = None
    sheet: Annotated[str | None, flag("NAME", "The worksheet, where several fit.")] = None

    def reading(self) -> "tl.Reading":
        return tl.Reading(**vars(self) | {"separator": "\t" if self.separator == "\\t" else self.separator})


@dataclass
class DesignFlags:
    """How a log differs from a coin toss with one row a person."""

    ignore: Annotated[Texts, flag("A,B", "Leave these out, such as anything recorded after the send.")] = None
    adjust_for: Annotated[
        Texts, flag("A,B", "Known before the send and adjusted for, but never targeted on.")
    ] = None
    cluster: Annotated[str | None, flag("COL", "The unit that was randomised, such as a store.")] = None
    weight: Annotated[str | None, flag("COL", "How many people each row stands for.")] = None
    as_of: Annotated[str | None, flag("COL|DATE", "Date features become ages at this time.")] = None
    period: Annotated[str | None, flag("COL", "The date or number of each row's campaign.")] = None
    later: Annotated[str | None, flag("COL", "The outcome after its window. Default: OUTCOME_later.")] = None

    def roles(self) -> Arguments:
        return vars(self) | {name: names(*getattr(self, name) or ()) for name in ("ignore", "adjust_for")}


@dataclass(kw_only=True)
class CampaignFlags:
    log: Log
    treatment: Annotated[str, flag("COL", "What each row was sent.")]
    outcome: Annotated[str, flag("COL", "Whether it bought; or an amount, or a count.")]
    engagement: Annotated[str | None, flag("COL", "Whether it took the offer up.")] = None
    revenue: Annotated[str | None, flag("COL", "The value of the order.")] = None
    goal: Annotated[str | None, flag("max|min", "min: the outcome is one to prevent, such as churn.")] = None
    positive: Annotated[str | None, flag("VALUE", "The outcome's label that means yes.")] = None
    outcome_kind: Annotated[
        str | None, flag("binary|count|amount", "Where its values leave that in doubt.")
    ] = None
    guardrail: Annotated[Texts, flag("COL", "A further outcome to learn and report. Repeatable.")] = None
    dose: Annotated[bool, Option("--dose", help="The treatment is an amount, with 0 for the control.")] = (
        False
    )
    control: Annotated[str | None, flag("VALUE", "The arm that got no offer, or the baseline offer.")] = None
    offer: Offers = None
    id: Annotated[str | None, flag("COL", "Names the person; never a feature.", "--id")] = None
    user: Annotated[str | None, flag("COL", "A user id to learn from.")] = None
    item: Annotated[str | None, flag("COL", "An item id to learn from.")] = None
    features: Annotated[str | None, flag("A,B", "Learn from these only. Default: all other columns.")] = None
    design: DesignFlags
    user_features: Annotated[str | None, flag("A,B", "Features of the user, for two towers.")] = None
    item_features: Annotated[str | None, flag("A,B", "Features of the item, for two towers.")] = None
    propensity: Annotated[
        Texts, flag("[ARM=]NUMBER|COL", "The chance of being sent the offer. Default: learn.")
    ] = None
    blank_as_zero: Annotated[
        bool, Option("--blank-as-zero", help="Read a blank outcome or engagement as no.")
    ] = False
    files: FileFlags

    def campaign(self) -> "tl.Campaign":
        roles = {name: value for name, value in vars(self).items() if name not in ("design", "files")}
        roles |= self.design.roles() | {
            "offers": roles.pop("offer") or (),
            "guardrails": names(*roles.pop("guardrail") or ()),
            "features": None if self.features is None else names(self.features),
            "user_features": names(self.user_features),
            "item_features": names(self.item_features),
            "propensity": per_offer(self.propensity, "--propensity", shares=True),
        }
        return tl.Campaign(**roles, reading=self.files.reading())


@dataclass
class AudienceFlags:
    files: FileFlags
    as_of: Annotated[str | None, flag("COL|DATE", "Count the audience's ages from this time.")] = None
    accept_shift: AcceptShift = False

    def options(self) -> Arguments:
        return {"as_of": self.as_of, "accept_shift": self.accept_shift, "reading": self.files.reading()}


@dataclass(kw_only=True)
class MoneyFlags:
    """What the offer earns and costs."""

    incentive: Annotated[
        str, flag("coupon|cash", "Paid on an engaged purchase (default), or on engagement.")
    ] = "coupon"
    margin: Annotated[
        str | None, flag("NUMBER|COL|%", "The gross profit of a sale or a unit, before the offer.")
    ] = None
    cost: Annotated[Texts, flag("[ARM=]NUMBER|COL|%", "The offer's face value. Default: 0, or its dose.")] = (
        None
    )
    send_cost: Annotated[Texts, flag("[ARM=]NUMBER|COL", "What every send costs. Default: 0.")] = None
    dose_cost: Annotated[
        str | None, flag("NUMBER|COL|%", "Times the dose, gives its cost. 1%: doses are percent off.")
    ] = None
    max_discount: Annotated[str | None, flag("AMOUNT", "The most that a percentage takes off an order.")] = (
        None
    )
    min_order: Annotated[str | None, flag("AMOUNT", "The least order on which the coupon is paid.")] = None
    uses: Annotated[str | None, flag("once|each", "Default: money once, and a percentage on each order.")] = (
        None
    )
    logged: Annotated[
        str | None, flag("before|after", "Amounts are from before the discount (default), or after.")
    ] = None
    guardrail_cost: Annotated[Texts, flag("COL=AMOUNT", "What one more of a guardrail costs.")] = None

    def parsed(self) -> "Incentive":
        if self.margin is None:
            raise InputError("Give --margin: the gross profit of a sale, as in --margin 20 or --margin 30%.")
        if self.incentive not in ("coupon", "cash"):
            raise InputError(f"--incentive must be coupon or cash; got {self.incentive!r}.")
        conditions = numbers(max_discount=self.max_discount, min_order=self.min_order)
        conditions |= {name: word for name, word in (("uses", self.uses), ("logged", self.logged)) if word}
        if conditions and self.incentive == "cash":
            raise InputError(
                f"--{min(conditions).replace('_', '-')} is for a coupon, and cash needs no order."
            )
        return (tl.Coupon if self.incentive == "coupon" else tl.Cash)(
            margin=number_or_column(self.margin),
            cost=per_offer(self.cost, "--cost"),
            send_cost=per_offer(self.send_cost, "--send-cost") or 0.0,
            dose_cost=None if self.dose_cost is None else number_or_column(self.dose_cost),
            guardrail_costs=by_name(self.guardrail_cost, "--guardrail-cost"),
            **conditions,
        )

    def if_given(self) -> "Incentive | None":
        return None if self == MoneyFlags() else self.parsed()


@dataclass(kw_only=True)
class BudgetFlags:
    budget: Annotated[str | None, flag("30%|5000", "At most this share, or this many, of the rows.")] = None
    spend: Annotated[
        Texts, flag("[VALUE=]AMOUNT", "At most this much expected spend: in all, or in a group.")
    ] = None
    spend_by: Annotated[str | None, flag("COL", "The groups that --spend VALUE=AMOUNT names.")] = None
    per_user: Annotated[int | None, flag("N", "At most this many offers to one user.")] = None
    min_roi: Annotated[str | None, flag("NUMBER", "The least profit over spend of any send.")] = None
    overspend_risk: Annotated[str | None, flag("5%", "Hold the chance of exceeding --spend to this.")] = None
    limit: Annotated[Texts, flag("COL=N", "At most this many extra of a guardrail, in all.")] = None
    cap: Annotated[Texts, flag("ARM=N", "At most this many sends of an offer.")] = None
    min_sends: Annotated[str | None, flag("N", "At least this many sends.")] = None
    exclude: Annotated[Texts, flag("COL", "Yes on the rows that get nothing, not even by exploration.")] = (
        None
    )
    eligible: Annotated[Texts, flag("ARM=COL", "Yes on the rows that may get that offer.")] = None
    offer: Offers = None

    def parsed(self) -> "tl.Budget":
        totals = [text for text in self.spend or () if "=" not in text]
        if "%" in "".join(totals) + (self.min_sends or ""):
            raise InputError(
                "--spend is an amount of money, and --min-sends a count. For a share of the rows, use "
                "--budget."
            )
        limits = numbers(
            spend=totals[-1] if totals else None,
            min_sends=self.min_sends,
            min_roi=self.min_roi,
            overspend_risk=self.overspend_risk,
        )
        if self.budget is not None:
            size, is_share = number(self.budget, "--budget"), "%" in self.budget
            if not is_share and "." in self.budget and size <= 1:
                raise InputError(
                    f"--budget {self.budget} could be a share of the rows or a count of them. Write "
                    f"{100 * size:g}% for the share, or a whole number for the count."
                )
            limits["share" if is_share else "count"] = size
        limits |= {"offers": self.offer or (), "guardrail_limits": by_name(self.limit, "--limit")}
        limits["group_spend"] = by_name(
            [text for text in self.spend or () if "=" in text], "--spend", "VALUE"
        )
        limits |= {"cap": by_name(self.cap, "--cap", "ARM"), "exclude": names(*self.exclude or ())}
        eligible = dict(text.partition("=")[::2] for text in self.eligible or ())
        if len(eligible) < len(self.eligible or ()) or not all(eligible.values()):
            raise InputError("Give --eligible as ARM=COL, at most once for each offer.")
        return tl.Budget(**limits, eligible=eligible, spend_by=self.spend_by, per_user=self.per_user)


@dataclass(kw_only=True)
class TermsFlags:
    money: MoneyFlags
    limits: BudgetFlags

    def parsed(self) -> "tuple[Incentive, tl.Budget]":
        return self.money.parsed(), self.limits.parsed()


@dataclass(kw_only=True)
class EvaluationFlags:
    """A plan, and a log to judge it on. That has the model's roles, but may have been assigned otherwise."""

    model: ModelFile
    log: Log
    terms: TermsFlags
    propensity: Annotated[
        Texts, flag("[ARM=]NUMBER|COL|learn", "This log's chance of a send. Default: as in fit.")
    ] = None
    treatment: Annotated[str | None, flag("COL", "This log's treatment column. Default: as in fit.")] = None
    control: Annotated[str | None, flag("VALUE", "Its arm that got no offer.")] = None
    positive: Annotated[str | None, flag("VALUE", "Its outcome's label that means yes.")] = None
    design: DesignFlags
    files: FileFlags
    seed: Seed = 0

    def parsed(self) -> "tuple[Model, tl.Campaign, Incentive, tl.Budget]":
        model = tl.load(self.model)
        model.at(self.design.as_of)
        roles, design = model.layout.roles, self.design.roles()
        flags = vars(self.design) | {"positive": self.positive}
        # A role that is given as '' is dropped.
        changed: Arguments = {name: value or None for name, value in flags.items() if value is not None}
        if self.treatment:
            changed |= {"treatment": self.treatment, "control": None, "offers": (), "propensity": None}
        if self.control is not None:
            changed["control"] = self.control
        if self.propensity:
            stated = None if self.propensity == ["learn"] else self.propensity
            changed["propensity"] = per_offer(stated, "--propensity", shares=True)
        if self.design.adjust_for is not None:
            changed["adjust_for"] = design["adjust_for"]
        if changed.pop("ignore", None) and roles.features is None:
            changed["ignore"] = [*roles.ignore, *design["ignore"]]
        campaign = tl.Campaign.like(self.log, replace(roles, **changed), self.files.reading())
        return model, campaign, *self.terms.parsed()


@dataclass
class ExperimentFlags:
    holdout: Annotated[str, flag("5%", "Send nothing to this share of rows, at random.")] = "0"
    explore: Annotated[str, flag("5%", "Send a random offer to this share of rows.")] = "0"


@dataclass
class MethodFlags:
    method: Annotated[
        str, flag("NAME", "auto (default), cf-mtl, gci, cf-or, cf-ips, cf-dr, naive, or, ips or dr.")
    ] = "auto"
    effort: Annotated[str | None, flag("fast|normal|thorough", "For auto: trade time for accuracy.")] = None
    learner: Annotated[
        str | None, flag("lightgbm|ncf", "The regression under the OR, IPS and DR methods.")
    ] = None
    preset: Annotated[str | None, flag("default|paper", "paper: the incentive paper's own network.")] = None
    device: Annotated[
        str | None, flag("auto|cpu|cuda|mps", "For networks. Default: a GPU where there is one.")
    ] = None
    strata_weight: Annotated[float | None, flag("NUMBER", "For cf-mtl: lambda, on its six terms.")] = None
    term_weights: Annotated[str | None, flag("1,1,1,1,1,1", "For cf-mtl: a weight for each term.")] = None

    def chosen(self) -> "Method":
        from truelift.models.fitting import method_named

        weights = [number(weight, "--term-weights") for weight in names(self.term_weights)]
        settings: Arguments = vars(self) | {"term_weights": weights or None}
        return method_named(settings.pop("method"), **settings)
