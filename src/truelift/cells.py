"""What every model predicts, and the five strata and the rates that follow from it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

STRATA = ("never_buyer", "never_taker", "coupon_taker", "coupon_buyer", "always_buyer")


@dataclass(frozen=True)
class Cells:
    """For each row and offer, `p_cy = P(engaged=c, bought=y | sent)`; and `mu0 = P(bought | not sent)`.

    `values` is shaped (rows, layers, 1 + 3 * offers). The first layer holds the chances. A second,
    where there is one, holds the revenue expected from each cell. Predictions, observed outcomes and
    doubly robust scores all take this shape, so that one formula serves them all.
    """

    values: Array

    @classmethod
    def of(cls, mu0: Array, p01: Array, p10: Array, p11: Array) -> Cells:
        """From `mu0` shaped (rows,) and the others shaped (rows,) or (rows, offers)."""
        return cls(
            np.concatenate([p if p.ndim > 1 else p[:, None] for p in (mu0, p01, p10, p11)], axis=1)[:, None]
        )

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Array | slice) -> Cells:
        return Cells(self.values[rows])

    @property
    def offers(self) -> int:
        return self.values.shape[2] // 3

    @property
    def arm_of_column(self) -> Array:
        """The arm in which each column of `values` is seen: 0 is the control."""
        return np.r_[0, np.tile(np.arange(1, self.offers + 1), 3)]

    def _cell(self, place: int) -> Array:
        return self.values[:, 0, 1 + place * self.offers : 1 + (place + 1) * self.offers]

    @property
    def mu0(self) -> Array:
        return self.values[:, 0, :1]

    @property
    def p01(self) -> Array:
        return self._cell(0)

    @property
    def p10(self) -> Array:
        return self._cell(1)

    @property
    def p11(self) -> Array:
        return self._cell(2)

    @property
    def mu1(self) -> Array:
        return self.p01 + self.p11

    @property
    def engagement(self) -> Array:
        return self.p10 + self.p11

    @property
    def uplift(self) -> Array:
        return self.mu1 - self.mu0

    @property
    def revenue(self) -> Cells | None:
        """The same cells weighted by order value, where it is known."""
        return Cells(self.values[:, 1:]) if self.values.shape[1] > 1 else None

    def with_order_values(self, order_values: Array) -> Cells:
        """Add the revenue layer, from the value of an order in each cell."""
        chances = self.values[:, 0]
        return Cells(np.stack([chances, chances * order_values], axis=1))

    def free_riders(self) -> Cells:
        """The cells of the always buyers alone, unclipped: they buy unsent, and engage if sent."""
        layers = (Cells(layer[:, None]) for layer in self.values.transpose(1, 0, 2))
        always = [identify(layer, clip=False)["always_buyer"] for layer in layers]
        return Cells(np.hstack([Cells.of(a[:, 0], 0 * a, 0 * a, a).values for a in always]))


def identify(cells: Cells, *, clip: bool = True) -> dict[str, Array]:
    """The five strata. Unclipped they are linear in the cells, so unbiased scores stay unbiased."""
    never_buyer = 1 - cells.p01 - cells.p10 - cells.p11
    always_buyer = cells.mu0 - cells.p01
    if clip:
        never_buyer, always_buyer = never_buyer.clip(min=0), always_buyer.clip(0, cells.p11)
    shares = never_buyer, cells.p01, cells.p10, cells.p11 - always_buyer, always_buyer
    return dict(zip(STRATA, shares, strict=True))


def rate_terms(cells: Cells, strata: dict[str, Array]) -> dict[str, tuple[Array, Array]]:
    """The ad paper's Table 2: each rate as a numerator and a denominator."""
    everyone = np.ones_like(cells.p11)
    return {
        "ctr": (cells.engagement, everyone),
        "cvr": (cells.p11, everyone),
        "tcvr": (strata["coupon_buyer"], everyone),
        "uplift": (cells.uplift, everyone),
        "late": (strata["coupon_buyer"], cells.engagement),
        "free_rider_share": (strata["always_buyer"], cells.p11),
    }


def row_scores(cells: Cells) -> dict[str, Array]:
    """Each row's strata and rates, shaped (rows, offers). An undefined rate is NaN."""
    strata = identify(cells)
    rates = {
        name: np.divide(above, below, out=np.full_like(above, np.nan), where=below > 0)
        for name, (above, below) in rate_terms(cells, strata).items()
    }
    uplift = rates.pop("uplift")
    return {**strata, "uplift": uplift, "other_effect": uplift - strata["coupon_buyer"], **rates}
