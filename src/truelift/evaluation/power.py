"""How large the next experiment must be."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

from scipy.special import ndtri

from truelift.display import Block, Shown, figure, percent
from truelift.economics import Incentive
from truelift.feedback import InputError, counted

_Z, _Z_POWER = float(ndtri(0.975)), float(ndtri(0.8))


@dataclass(frozen=True, repr=False)
class Power(Shown):
    """A test of `rows` with a `holdout`, which measures each offer's `quantity` to within `precision`.

    That holds 95 times in 100. It shows an effect of `detectable` to be above zero 80 times in 100.

    Examples:
        >>> tl.power(0.1, rows=20_000).holdout
        0.5
    """

    rows: int
    holdout: float
    quantity: str
    precision: float
    detectable: float

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def blocks(self) -> list[Block]:
        form = percent if self.quantity == "uplift" else figure
        controls = round(self.rows * self.holdout)
        title = f"Use {counted(self.rows)}, and hold out {percent(self.holdout)} ({controls:,})"
        note = (
            f"That measures {self.quantity} to within {form(self.precision)} either way, and detects "
            f"{form(self.detectable)} four times in five."
        )
        return [Block(title, notes=[note])]


def power(
    base_rate: float,
    *,
    uplift: float = 0.0,
    precision: float | None = None,
    rows: int | None = None,
    holdout: float | None = None,
    offers: int = 1,
    incentive: Incentive | None = None,
    redemption: float | None = None,
) -> Power:
    """The rows and the holdout that a precision needs, with no credit taken for adjusting by features.

    Give `precision` for the fewest rows, both it and `rows` for the smallest holdout, or `rows` alone
    for the precision that they buy.

    Args:
        base_rate: The share who buy without an offer.
        uplift: The expected rise in that share.
        precision: Half the width of the 95% interval: of uplift, or with `incentive` of profit a send.
        rows: The size of the test.
        holdout: The share that gets no offer. By default, the share that needs the fewest rows.
        offers: How many offers share the rest.
        incentive: Measure profit under these amounts, in place of uplift.
        redemption: The share of those sent who are paid. By default, all who buy.

    Returns:
        The test's size and holdout, and what it can measure.

    Examples:
        >>> tl.power(0.1, precision=0.01).rows
        13830
    """
    buying = base_rate + uplift
    if not (0 < base_rate < 1 and 0 < buying < 1):
        raise InputError("--base-rate, and it plus --uplift, must lie between 0 and 1. Write 15% or 0.15.")
    sized = (precision or rows) and min(precision or 1, rows or 1, offers) > 0
    if not sized or (holdout is not None and not 0 < holdout < 1):
        raise InputError("Give a --precision or --rows above zero, and any --holdout between 0% and 100%.")
    if precision and not 1e-100 < precision < 1e100:
        raise InputError(f"No test has a precision of {precision}. Give a --precision such as 1%.")
    if redemption is not None and not 0 <= redemption <= 1:
        raise InputError("--redemption must lie between 0 and 1. Write 15% or 0.15.")
    unsent, sent = base_rate * (1 - base_rate), buying * (1 - buying)
    if incentive:
        margin, cost = _amounts(incentive)
        paid = buying if redemption is None else redemption
        covariance = min(paid, buying) - paid * buying
        unsent = margin**2 * unsent
        sent = margin**2 * sent + cost**2 * paid * (1 - paid) - 2 * margin * cost * covariance
        if sent < 1e-12 * unsent and not holdout:
            raise InputError(
                f"With --margin equal to --cost ({cost:g}) and every buyer paid, those who are sent the "
                "offer earn nothing, so it is a sure loss and no holdout is best. Check the amounts, give "
                "the share who are paid as --redemption, or fix a --holdout."
            )
    sent = max(sent, 0) * offers

    def variance(share: float) -> float:
        return unsent / share + sent / (1 - share)

    best = math.sqrt(unsent) / (math.sqrt(unsent) + math.sqrt(sent))
    if precision and rows and not holdout:
        allowed = rows * (precision / _Z) ** 2
        if allowed < variance(best):
            needed = math.ceil(variance(best) * (_Z / precision) ** 2)
            raise InputError(f"No holdout gives that precision on {counted(rows)}. It takes {needed:,}.")
        middle = allowed + unsent - sent
        holdout = 2 * unsent / (middle + math.sqrt(max(middle**2 - 4 * allowed * unsent, 0)))
    holdout = holdout or best
    rows = rows or math.ceil(variance(holdout) * (_Z / (precision or 1)) ** 2)
    error = math.sqrt(variance(holdout) / rows)
    quantity = "profit a send" if incentive else "uplift"
    return Power(rows, holdout, quantity, _Z * error, (_Z + _Z_POWER) * error)


def _amounts(incentive: Incentive) -> tuple[float, float]:
    margin, cost = incentive.margin, incentive.cost or 0.0
    if not (isinstance(margin, int | float) and isinstance(cost, int | float) and margin):
        raise InputError("There is no table here, so give --margin (above zero) and --cost as plain numbers.")
    return margin, cost
