"""A fitted model: the same for every method."""

from __future__ import annotations

import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from truelift.arrays import Array, by_column
from truelift.display import Block, Shown
from truelift.encoding.features import Features
from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.feedback import InputError, counted, expect, quoted
from truelift.files import PathLike
from truelift.means import (
    ENGAGED,
    ENGAGED_PART,
    LATER,
    LATER_REVENUE,
    Means,
)
from truelift.models.evidence import Evidence
from truelift.models.fold import Fold, quantities_of
from truelift.models.folds import Fitted, by_fold, in_chunks
from truelift.models.forward import Forward
from truelift.models.payouts import Payouts
from truelift.models.record import TrackRecord
from truelift.models.unlearned import Unlearned
from truelift.models.watermark import Watermark
from truelift.order_sizes import OrderSizes
from truelift.spelling import ages
from truelift.storage import archive

Ranking = Literal["profit", "uplift", "purchase"]


@dataclass(frozen=True, repr=False)
class Model(Shown):
    """A method fitted to a campaign, once for each fold. Make one with `fit` or `load`.

    Attributes:
        method: The method's name.
        ranking: What a plan ranks rows by: `profit` or, for the papers' baselines, `uplift` or `purchase`.
        arm_rows: The log's rows in each arm, the control first.
        order_spread: The mean square of an order's value over the square of its mean.
        payouts: Corrects a plan's spend. A format 1 file has none.
        watermark: Recognises the log after an edit. A format 1 file has none.
        order_sizes: How discounted orders vary, for a coupon with a cap or a minimum order.
        evidence: What held-out rows showed along each feature, for `explain`.
        record: What they showed in each band of uplift, for the promise in a `readout`.
        forward: With periods, what it takes to prove a plan forward in time.

    Examples:
        >>> model.offers, "channel" in model.features
        (['coupon'], True)
    """

    method: str
    ranking: Ranking
    layout: Layout
    folds: list[Fold]
    arm_rows: list[int]
    order_spread: float
    payouts: Payouts | None = None
    watermark: Watermark | None = None
    order_sizes: OrderSizes | None = None
    evidence: Evidence | None = None
    record: TrackRecord | None = None
    forward: Forward | None = None

    @property
    def offers(self) -> list[str]:
        """The offers' labels, in the order of the predictions' columns. With doses, those of the knots."""
        return self.layout.arms.offers

    @cached_property
    def quantities(self) -> tuple[str, ...]:
        """What it predicts in each arm."""
        later = (LATER, LATER_REVENUE)[: 1 + bool(self.layout.roles.revenue)]
        return *quantities_of(self.layout), *later * self.fades

    @property
    def fades(self) -> bool:
        """Whether part of the effect was found to be lost after the window."""
        return any(fold.lasting and fold.lasting.lost is not None for fold in self.folds)

    @property
    def earlier(self) -> Model:
        """As it was before its proving periods, or else itself."""
        return replace(self, folds=self.forward.earlier) if self.forward and self.forward.earlier else self

    @property
    def features(self) -> list[str]:
        """The columns that an audience must have."""
        return sorted(self.layout.encoder.names)

    @property
    def mean_order(self) -> float | None:
        """The mean value of an order, where the log had revenue."""
        means = [fold.orders.mean for fold in self.folds if fold.orders]
        return float(np.mean(means)) if means else None

    def at(self, as_of: str | dt.date | None) -> Model:
        """The same model, counting ages from another column or date. None keeps the log's."""
        if as_of is not None and not self.layout.roles.as_of:
            raise InputError(
                "This model takes dates as they stand, so it has no use for --as-of. Fit it again with "
                "--as-of, to turn them into ages."
            )
        return self if as_of is None else replace(self, layout=self.layout.at(ages.as_of_text(as_of)))

    @cached_property
    def _unlearned(self) -> Unlearned:
        return Unlearned.of(self.layout.encoder)

    def _mean_of(self, folds: Sequence[Fold]) -> Fitted:
        """The mean of some folds' predictions, taking a value that was never learned as an average one."""

        def mean(x: Features) -> Array:
            total = folds[0](x)
            for fold in folds[1:]:
                total += fold(x)
            return total / len(folds)

        return lambda x: self._rounded(self._unlearned.averaged(mean, Features(by_column(x.bins).T, x.ids)))

    def predict(self, x: Features) -> Means:
        """For new rows, once encoded: the mean of the folds' predictions."""
        expect(x, Features, "To score a table, call score(model, table).")
        return Means(self.quantities, in_chunks(self._mean_of(self.folds), x))

    def held_out(self, rows: Rows) -> Means:
        """For rows of a log: each from the fit that cannot have seen it."""
        return Means(self.quantities, by_fold([self._mean_of([fold]) for fold in self.folds], rows))

    def by_fit(self, x: Features) -> list[Means]:
        """Each fold's own predictions for the same rows."""
        return [Means(self.quantities, in_chunks(self._mean_of([fold]), x)) for fold in self.folds]

    def _rounded(self, values: Array) -> Array:
        """To 30 bits. That drops what varies with the size of a batch, so equal rows stay equal.

        An engaged part and the rest are rounded apart, so that neither goes below zero.
        """
        means = Means(self.quantities, values)
        parts = {ENGAGED: means.redeemed, **ENGAGED_PART}
        pairs = [(means.by_arm(q), means.by_arm(parts[q])) for q in self.quantities if q in parts]
        for whole, part in pairs:
            whole -= part
        bits = values.view(np.uint64)
        bits += np.uint64(2**21)
        bits &= ~np.uint64(2**23 - 1)
        for whole, part in pairs:
            whole += part
        return values

    def save(self, path: PathLike) -> None:
        """Write the model file, whole or not at all."""
        archive.write(path, "model", self)

    def blocks(self) -> list[Block]:
        arms, roles = self.layout.arms, self.layout.roles
        offers = f"Offers: {quoted(sorted(arms.offers), 20)}"
        if arms.doses:
            offers = f"Doses: {arms.offers[0]} to {arms.offers[-1]}"
        return [
            Block(
                f"Model {self.method!r}, fitted on {counted(sum(self.arm_rows))}",
                notes=[
                    f"{offers}, against the control {arms.control!r}",
                    f"Aim: to {roles.aim}{', read as a number' * roles.numeric}",
                    *([f"Guardrails: {quoted(roles.guardrails, 20)}"] if roles.guardrails else []),
                    *(
                        [f"Periods: each counts {self.forward.decay:.0%} as much as the next"]
                        if self.forward and self.forward.decay < 1
                        else []
                    ),
                    f"Features: {quoted(self.features, 60) or 'none'}",
                ],
            )
        ]


def fitted(model: Model) -> Model:
    return expect(model, Model, "The model comes first: get one from fit(campaign) or load(path).")


def load(path: PathLike) -> Model:
    """Open a model file. Nothing in it is ever run.

    Args:
        path: A file that `Model.save` or the command wrote, in this release or an earlier one.

    Returns:
        The model.

    Examples:
        >>> model.save("model.truelift")
        >>> tl.load("model.truelift").offers
        ['coupon']
    """
    return archive.read(path, "model", Model)
