"""What each column of a log is for."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from truelift.economics import PerOffer
from truelift.feedback import InputError, expect
from truelift.spelling import ages
from truelift.tables.sheets import name_key

OUTCOME_KINDS = ("binary", "count", "amount")
_SINGLE = "treatment", "outcome", "engagement", "revenue", "id", "user", "item", "weight", "period", "later"
_UNWANTED = re.compile(
    r"churn|cancel|unsub|opt(ed)? ?out|refund|default|charge ?(back|off)|complain|attrit|fraud|delinq"
    r"|uninstall|no ?show|drop(ped)? ?out|abandon|terminat|deactivat|inactiv|dormant|\b(not?|non) "
    r"|\b(return(s|ed)?|lapsed?|left|exited|quit|lost|bounced?|closed)\b"
)


def words(name: str) -> str:
    """A name as lower-case words: `isControl` and `is_control` are both `is control`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


@dataclass(frozen=True, kw_only=True)
class Roles:
    """The arguments of `Campaign` that describe its columns."""

    treatment: str
    outcome: str
    engagement: str | None = None
    revenue: str | None = None
    control: str | None = None
    offers: Sequence[str] = ()
    id: str | None = None
    user: str | None = None
    item: str | None = None
    features: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    user_features: Sequence[str] = ()
    item_features: Sequence[str] = ()
    propensity: PerOffer | None = None
    blank_as_zero: bool = False
    adjust_for: Sequence[str] = ()
    cluster: str | None = None
    weight: str | None = None
    goal: str | None = None
    positive: str | None = None
    as_of: str | None = None
    outcome_kind: str | None = None
    dose: bool = False
    guardrails: Sequence[str] = ()
    period: str | None = None
    later: str | None = None

    def __post_init__(self) -> None:
        for role in (*_SINGLE, "cluster"):
            if getattr(self, role) is not None:
                expect(getattr(self, role), str, f"Give the name of the {role} column, not its values.")
        taken: dict[str, str] = {}
        uses = [*self._singles().items(), *(("a feature", name) for name in self.named_features)]
        uses += [("--adjust-for", name) for name in self.adjust_for]
        uses += [("--guardrail", name) for name in self.guardrails]
        for role, name in uses:
            if (first := taken.setdefault(name_key(name), role)) != role:
                raise InputError(f"Column {name!r} is given as {first} and as {role}. Choose one.")
        if self.features is not None and self.ignore:
            raise InputError("Give --features or --ignore, not both.")
        if self.outcome_kind not in (None, *OUTCOME_KINDS):
            raise InputError(f"--outcome-kind must be binary, count or amount; got {self.outcome_kind!r}.")
        if self.numeric and self.positive is not None:
            raise InputError(
                "--positive names a label that means yes, so the outcome is no number. Choose one."
            )
        self._check_goal()

    def _check_goal(self) -> None:
        if self.goal not in (None, "max", "min"):
            raise InputError(f"--goal must be max or min; got {self.goal!r}.")
        names = [name for name in (self.outcome, self.positive) if name and _UNWANTED.search(words(name))]
        if names and not self.goal:
            raise InputError(
                f"The outcome {names[-1]!r} may be one that you want less of. Give --goal min to prevent "
                "it, with --margin as the worth of preventing one; or --goal max to raise it."
            )
        if self.goal == "min" and self.revenue:
            raise InputError(
                "--revenue is the value of an order, and an outcome to prevent has none. With --goal min, "
                "give the worth of preventing one as --margin: a number or a column."
            )

    def _singles(self) -> dict[str, str]:
        return {f"--{role}": name for role in _SINGLE if (name := getattr(self, role))}

    @property
    def numeric(self) -> bool:
        """Whether the outcome is an amount or a count."""
        return self.outcome_kind in ("count", "amount")

    @property
    def counts_orders(self) -> bool:
        """Whether the outcome counts the orders that a row's revenue came from."""
        return self.outcome_kind == "count" and bool(self.revenue)

    @property
    def gained(self) -> str:
        """What uplift is counted in, as a heading."""
        if not self.numeric:
            return (
                f"Fewer {self.outcome if self.positive is None else self.positive}"
                if self.goal == "min"
                else "Extra conversions"
            )
        return f"{'Fall in' if self.goal == 'min' else 'Extra'} {self.outcome}"

    @property
    def named_features(self) -> list[str]:
        return [*(self.features or ()), *self.user_features, *self.item_features]

    @property
    def identifiers(self) -> list[str]:
        return [name for name in (self.id, self.user, self.item) if name]

    @property
    def person(self) -> str | None:
        """The column whose rows are capped by `--per-user`."""
        return self.user or self.id

    @property
    def unit(self) -> str | None:
        """The column whose rows share an error."""
        return self.cluster or self.person

    @property
    def aim(self) -> str:
        """What the offer is for, such as `lower 'churned'`."""
        outcome = repr(self.outcome) if self.positive is None else f"{self.outcome!r} = {self.positive!r}"
        return f"{'lower' if self.goal == 'min' else 'raise'} {outcome}"

    @property
    def observations(self) -> list[str]:
        names = self.treatment, self.outcome, self.engagement, self.revenue, *self.guardrails
        return [name for name in names if name]

    @property
    def propensity_columns(self) -> list[str]:
        given = self.propensity
        chances = given.values() if isinstance(given, Mapping) else [given]
        return [chance for chance in chances if isinstance(chance, str)]

    @property
    def columns(self) -> list[str]:
        """Every column that has a role other than feature."""
        design = [name for name in (self.cluster, self.weight, self.period, self.later) if name]
        known_before = [*self.adjust_for, *ages.as_of_columns(self.as_of)]
        return [*self.observations, *self.identifiers, *self.propensity_columns, *design, *known_before]
