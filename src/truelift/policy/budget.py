"""The limits on a plan."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

from truelift.feedback import InputError


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits that all hold at once. With none, every profitable row is chosen.

    Attributes:
        share: At most this share of the rows, from 0 to 1.
        count: At most this many rows.
        spend: At most this much expected spend. A mapping is taken as `group_spend`.
        per_user: At most this many offers to one user.
        min_roi: Only sends whose profit is at least this many times their spend.
        overspend_risk: Plan below `spend`, so that the chance of really spending more is this.
        offers: Plan with only these offers or doses. A dose may be any within the tested range.
        guardrail_limits: At most this many extra of a guardrail in all, by its column.
        exclude: Columns that say yes on the rows that get nothing, not even by exploration.
        eligible: By an offer's label, the column that says yes on the rows that may get it.
        cap: By an offer's label, the most sends of it.
        min_sends: At least this many sends, even if some lose money.
        spend_by: The column whose values are the groups of `group_spend`.
        group_spend: At most this much expected spend in each group.

    Examples:
        >>> tl.plan(model, shop.audience, coupon, tl.Budget(share=0.3, spend=100)).spend <= 100
        True
    """

    share: float | None = None
    count: int | None = None
    spend: float | None = None
    per_user: int | None = None
    min_roi: float | None = None
    overspend_risk: float | None = None
    offers: Sequence[str] = ()
    guardrail_limits: Mapping[str, float] = field(default_factory=dict, hash=False)

    exclude: Sequence[str] = ()
    eligible: Mapping[str, str] = field(default_factory=dict, hash=False)
    cap: Mapping[str, float] = field(default_factory=dict, hash=False)
    min_sends: float | None = None
    spend_by: str | None = None
    group_spend: Mapping[str, float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        offers = [self.offers] if isinstance(self.offers, str | Real) else self.offers
        object.__setattr__(self, "offers", tuple(map(str, offers)))
        object.__setattr__(
            self, "exclude", (self.exclude,) if isinstance(self.exclude, str) else tuple(self.exclude)
        )
        if isinstance(self.spend, Mapping):
            object.__setattr__(self, "group_spend", self.spend)
            object.__setattr__(self, "spend", None)
        for name in ("guardrail_limits", "eligible", "cap", "group_spend"):
            if not isinstance(given := getattr(self, name), Mapping):
                raise InputError(f"Give the budget's {name} by name, as in {{'a': ...}}; got {given!r}.")
            object.__setattr__(self, name, {str(key): value for key, value in given.items()})
        singles = "share", "count", "spend", "per_user", "min_roi", "overspend_risk", "min_sends"
        numbers = {name: getattr(self, name) for name in singles}
        for noun, given in {
            "limit on": self.guardrail_limits,
            "cap on": self.cap,
            "spend in": self.group_spend,
        }.items():
            numbers |= {f"{noun} {name!r}": value for name, value in given.items()}
        for name, value in numbers.items():
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise InputError(f"The budget's {name} must be a number, zero or more; got {value!r}.")
        if (self.share or 0) > 1:
            raise InputError(f"A share of {self.share:.0%} is more than all the rows. 30% is 0.3.")
        if (self.count or 0) % 1:
            raise InputError(
                f"{self.count:g} is not a whole count of rows. A share is 30%, or in Python share=0.3."
            )
        if (self.per_user or 0) % 1 or self.per_user == 0:
            raise InputError("--per-user must be a whole number, 1 or more.")
        if self.overspend_risk is not None and (self.spend is None or not 0 < self.overspend_risk <= 0.5):
            raise InputError("--overspend-risk needs --spend, and a chance above 0 and up to 50%.")
        if bool(self.spend_by) != bool(self.group_spend):
            raise InputError("A budget for each group takes both --spend-by COLUMN and --spend VALUE=AMOUNT.")
        if any(sends % 1 for sends in (*self.cap.values(), self.min_sends or 0)):
            raise InputError("--cap and --min-sends count sends, so they must be whole numbers.")

    @property
    def columns(self) -> list[str]:
        """Those that it reads from each row."""
        return list(dict.fromkeys([*self.exclude, *self.eligible.values(), *filter(None, [self.spend_by])]))

    @property
    def constraints(self) -> list[str]:
        """The flags of those limits that only a plan of each row can keep."""
        given = {"--exclude": self.exclude, "--eligible": self.eligible, "--cap": self.cap}
        return [
            flag
            for flag, limit in (given | {"--min-sends": self.min_sends, "--spend-by": self.spend_by}).items()
            if limit
        ]

    @property
    def on_money(self) -> bool:
        """Whether the choice of rows depends on their spend."""
        return (self.spend, self.min_roi, self.spend_by) != (None, None, None)

    def limits(self, rows: float) -> Limits:
        """The limits for a table of this many rows."""
        by_share = math.inf if self.share is None else math.floor(self.share * rows + 1e-6)
        return Limits(
            min(by_share, math.inf if self.count is None else self.count),
            math.inf if self.spend is None else self.spend,
            self.per_user,
            self.guardrail_limits,
            self.min_sends or 0,
            self.cap,
            self.group_spend,
        )


@dataclass(frozen=True)
class Limits:
    """A budget's totals for one table. The most sends `per_user` is the only one that is not shared."""

    sends: float = math.inf
    spend: float = math.inf
    per_user: int | None = None
    guardrails: Mapping[str, float] = field(default_factory=dict)
    min_sends: float = 0
    cap: Mapping[str, float] = field(default_factory=dict)
    group_spend: Mapping[str, float] = field(default_factory=dict)

    @property
    def shared(self) -> bool:
        """Whether rows compete for anything."""
        return min(self.sends, self.spend) < math.inf or bool(self.group_spend)

    @property
    def many(self) -> bool:
        """Whether there are more than the head count and the money, which a `Cutoff` keeps by itself."""
        return bool(self.guardrails or self.min_sends or self.cap or self.group_spend)

    def scaled(self, share: float) -> Limits:
        """The limits for a share of the rows."""
        sends = self.sends if self.sends == math.inf else math.floor(self.sends * share + 1e-6)
        spend = self.spend if self.spend == math.inf else self.spend * share
        guardrails, cap, group_spend = (
            {name: most * share for name, most in limits.items()}
            for limits in (self.guardrails, self.cap, self.group_spend)
        )
        min_sends = math.floor(self.min_sends * share + 1e-6)
        return Limits(sends, spend, self.per_user, guardrails, min_sends, cap, group_spend)
