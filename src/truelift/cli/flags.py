"""The groups of flags that commands share, and the library objects that they stand for."""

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


def flag(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False)


Log = Annotated[Path, Argument(metavar="LOG", help="The past campaign: a file, folder or glob.")]
Audience = Annotated[Path, Argument(metavar="AUDIENCE", help="The rows to choose from.")]
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file written by fit or run.")]
OutTable = Annotated[Path, flag("FILE", "A .csv, .tsv, .csv.gz, .parquet or .xlsx file.")]
Seed = Annotated[int, flag("N", "The same seed gives the same result.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Texts = list[str] | None
AdjustFor = Annotated[Texts, flag("A,B", "Known before the send and adjusted for, but never targeted on.")]
Cluster = Annotated[str | None, flag("COL", "The unit that was randomised, such as a store.")]
Weight = Annotated[str | None, flag("COL", "How many people each row stands for.")]
AcceptShift = Annotated[bool, Option("--accept-shift", help="Go on with an audience that looks broken.")]
AudienceAsOf = Annotated[str | None, flag("COL|DATE", "The audience's own --as-of.")]
AsOf = Annotated[str | None, flag("COL|DATE", "Date features become ages at this time.")]
Ignore = Annotated[Texts, flag("A,B", "Leave these out, such as anything recorded after the send.")]


def number(text: str, name: str) -> float:
    """A flag's value: `0.3` and `30%` are the same."""
    try:
        if re.fullmatch(r"[1-9]\d{0,2}\.\d00", text.strip()):  # Three thousand, or three?
            raise ValueError
        return float(text.strip().removesuffix("%")) / (100 if text.strip().endswith("%") else 1)
    except ValueError:
        raise InputError(
            f"{name} must be a plain number, such as 2500 or 0.5; got {text!r}."
            + " For money, use --spend." * (name == "--budget")
        ) from None


def optional(text: str | None, name: str) -> float | None:
    return None if text is None else number(text, name)


def names(text: str | None) -> list[str]:
    import csv

    return [name.strip() for name in next(csv.reader([text or ""]), []) if name.strip()]


def check_table(out: Path, *inputs: Path) -> None:
    """Before any long work."""
    from truelift.tables.writing import check_format

    refuse_overwrite([out], inputs)
    check_format(out)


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


@dataclass
class FileFlags:
    encoding: Annotated[str | None, flag("NAME", "The text's encoding, if it is not found.")] = None
    separator: Annotated[str | None, flag("CHAR", "The character between fields, if it is not found.")] = None
    decimal: Annotated[str | None, flag(".|,", "The decimal mark, where numbers are ambiguous.")] = None
    date_order: Annotated[str | None, flag("dmy|mdy", "Where dates are ambiguous.")] = None
    sheet: Annotated[str | None, flag("NAME", "The worksheet, where several fit.")] = None

    def reading(self) -> "tl.Reading":
        return tl.Reading(**vars(self) | {"separator": "\t" if self.separator == "\\t" else self.separator})


@dataclass(kw_only=True)
class RoleFlags:
    treatment: Annotated[str, flag("COL", "What each row was sent.")]
    outcome: Annotated[str, flag("COL", "Whether it bought.")]
    engagement: Annotated[str | None, flag("COL", "Whether it took the offer up.")] = None
    revenue: Annotated[str | None, flag("COL", "The value of the order.")] = None
    goal: Annotated[str | None, flag("max|min", "min: the outcome is one to prevent, such as churn.")] = None
    positive: Annotated[str | None, flag("VALUE", "The outcome's label that means yes.")] = None
    control: Annotated[str | None, flag("VALUE", "The arm that got no offer.")] = None
    offer: Annotated[Texts, flag("VALUE", "Use only this arm and the control. Repeatable.")] = None
    id: Annotated[str | None, flag("COL", "Names the person; never a feature.", "--id")] = None
    user: Annotated[str | None, flag("COL", "A user id to learn from.")] = None
    item: Annotated[str | None, flag("COL", "An item id to learn from.")] = None
    features: Annotated[str | None, flag("A,B", "Learn from these only. Default: all other columns.")] = None
    ignore: Ignore = None
    adjust_for: AdjustFor = None
    cluster: Cluster = None
    weight: Weight = None
    as_of: AsOf = None
    user_features: Annotated[str | None, flag("A,B", "Features of the user, for two towers.")] = None
    item_features: Annotated[str | None, flag("A,B", "Features of the item, for two towers.")] = None
    propensity: Annotated[
        Texts, flag("[ARM=]NUMBER|COL", "The chance of being sent the offer. Default: learn.")
    ] = None
    blank_as_zero: Annotated[
        bool, Option("--blank-as-zero", help="Read a blank outcome or engagement as no.")
    ] = False

    def campaign(self, log: Path, files: FileFlags) -> "tl.Campaign":
        given: dict[str, Any] = vars(self) | {
            "features": None if self.features is None else names(self.features),
            "ignore": names(",".join(self.ignore or ())),
            "adjust_for": names(",".join(self.adjust_for or ())),
            "user_features": names(self.user_features),
            "item_features": names(self.item_features),
            "propensity": _propensity(self.propensity),
        }
        return tl.Campaign(log, offers=given.pop("offer") or (), reading=files.reading(), **given)


def _propensity(texts: Texts) -> Any:
    return per_offer(texts, "--propensity", shares=True)


@dataclass
class LaterLogFlags:
    """A log for a fitted model has the model's roles, but may have been assigned in another way."""

    propensity: Annotated[
        Texts, flag("[ARM=]NUMBER|COL|learn", "This log's chance of a send. Default: as in fit.")
    ] = None

    treatment: Annotated[str | None, flag("COL", "This log's treatment column. Default: as in fit.")] = None
    control: Annotated[str | None, flag("VALUE", "Its arm that got no offer.")] = None
    positive: Annotated[str | None, flag("VALUE", "Its outcome's label that means yes.")] = None
    ignore: Ignore = None
    adjust_for: AdjustFor = None
    cluster: Cluster = None
    weight: Weight = None
    as_of: AsOf = None

    def campaign(self, model: "Model", log: Path, files: FileFlags) -> "tl.Campaign":
        roles = model.layout.roles
        if self.treatment:
            roles = replace(roles, treatment=self.treatment, control=None, offers=(), propensity=None)
        if self.control is not None:
            roles = replace(roles, control=self.control)
        if self.propensity:
            roles = replace(
                roles, propensity=None if self.propensity == ["learn"] else _propensity(self.propensity)
            )
        if self.adjust_for is not None:
            roles = replace(roles, adjust_for=names(",".join(self.adjust_for)))
        if self.ignore and roles.features is None:
            roles = replace(roles, ignore=[*roles.ignore, *names(",".join(self.ignore))])
        model.at(self.as_of)
        flags = {name: getattr(self, name) for name in ("positive", "cluster", "weight", "as_of")}
        given: dict[str, Any] = {name: value or None for name, value in flags.items() if value is not None}
        return tl.Campaign.like(log, replace(roles, **given), files.reading())


@dataclass
class AudienceFlags:
    as_of: Annotated[str | None, flag("COL|DATE", "Count the audience's ages from this time.")] = None
    accept_shift: AcceptShift = False


@dataclass(kw_only=True)
class MoneyFlags:
    incentive: Annotated[
        str, flag("coupon|cash", "Paid on an engaged purchase (default), or on engagement.")
    ] = "coupon"
    margin: Annotated[str, flag("NUMBER|COL|%", "The gross profit of a sale, before the offer.")]
    cost: Annotated[Texts, flag("[ARM=]NUMBER|COL|%", "The offer's face value. Default: 0.")] = None
    send_cost: Annotated[Texts, flag("[ARM=]NUMBER|COL", "What every send costs. Default: 0.")] = None

    def terms(self) -> "Incentive":
        if self.incentive not in ("coupon", "cash"):
            raise InputError(f"--incentive must be coupon or cash; got {self.incentive!r}.")
        return (tl.Coupon if self.incentive == "coupon" else tl.Cash)(
            margin=number_or_column(self.margin),
            cost=per_offer(self.cost, "--cost") or 0.0,
            send_cost=per_offer(self.send_cost, "--send-cost") or 0.0,
        )


@dataclass
class BudgetFlags:
    budget: Annotated[str | None, flag("30%|5000", "At most this share, or this many, of the rows.")] = None
    spend: Annotated[str | None, flag("AMOUNT", "At most this much expected spend.")] = None
    per_user: Annotated[int | None, flag("N", "At most this many offers to one user.")] = None
    min_roi: Annotated[str | None, flag("NUMBER", "The least profit over spend of any send.")] = None
    overspend_risk: Annotated[str | None, flag("5%", "Hold the chance of exceeding --spend to this.")] = None

    def limits(self) -> "tl.Budget":
        size: Any = optional(self.budget, "--budget")
        if self.budget and "%" not in self.budget and "." in self.budget and size <= 1:
            raise InputError(
                f"--budget {self.budget} could be a share of the rows or a count of them. Write "
                f"{100 * size:g}% for the share, or a whole number for the count."
            )
        if "%" in (self.spend or ""):
            raise InputError("--spend is an amount of money. For a share of the rows, use --budget.")
        return tl.Budget(
            **{"share" if "%" in (self.budget or "") else "count": size},
            spend=optional(self.spend, "--spend"),
            per_user=self.per_user,
            min_roi=optional(self.min_roi, "--min-roi"),
            overspend_risk=optional(self.overspend_risk, "--overspend-risk"),
        )


@dataclass
class ExperimentFlags:
    holdout: Annotated[str, flag("5%", "Send nothing to this share of rows, at random.")] = "0"
    explore: Annotated[str, flag("5%", "Send a random offer to this share of rows.")] = "0"

    def shares(self) -> dict[str, Any]:
        return {name: number(text, f"--{name}") for name, text in vars(self).items()}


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
        settings: dict[str, Any] = vars(self) | {"term_weights": weights or None}
        return method_named(settings.pop("method"), **settings)
