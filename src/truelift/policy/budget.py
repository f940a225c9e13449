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
        spend: At most this much expected spend.
        per_user: At most this many offers to one user.
        min_roi: Only sends whose profit is at least this many times their spend.
        overspend_risk: Plan below `spend`, so that the chance of really spending more is this.
        offers: Plan with only these offers or doses. A dose may be any within the tested range.
        guardrail_limits: At most this many extra of a guardrail in all, by its column.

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

    def __post_init__(self) -> None:
        offers = [self.offers] if isinstance(self.offers, str | Real) else self.offers
        object.__setattr__(self, "offers", tuple(map(str, offers)))
        numbers = {
            name: value for name, value in vars(self).items() if name not in ("offers", "guardrail_limits")
        }
        for name, value in (
            numbers | {f"limit on {n!r}": v for n, v in self.guardrail_limits.items()}
        ).items():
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

    @property
    def on_money(self) -> bool:
        """Whether the choice of rows depends on their spend."""
        return (self.spend, self.min_roi) != (None, None)

    def limits(self, rows: float) -> Limits:
        """The limits for a table of this many rows."""
        by_share = math.inf if self.share is None else math.floor(self.share * rows + 1e-6)
        return Limits(
            min(by_share, math.inf if self.count is None else self.count),
            math.inf if self.spend is None else self.spend,
            self.per_user,
            self.guardrail_limits,
        )


@dataclass(frozen=True)
class Limits:
    """The most `sends` and expected `spend` in all, the most sends to one person, and the most extra of each
    of some `guardrails`."""

    sends: float = math.inf
    spend: float = math.inf
    per_user: int | None = None
    guardrails: Mapping[str, float] = field(default_factory=dict)

    @property
    def shared(self) -> bool:
        """Whether rows compete for anything."""
        return min(self.sends, self.spend) < math.inf

    def scaled(self, share: float) -> Limits:
        """The limits for a share of the rows."""
        sends = self.sends if self.sends == math.inf else math.floor(self.sends * share + 1e-6)
        guardrails = {name: most * share for name, most in self.guardrails.items()}
        return Limits(
            sends, self.spend if self.spend == math.inf else self.spend * share, self.per_user, guardrails
        )
