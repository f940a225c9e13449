"""A fitted model: the same for every method."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from truelift.cells import Array, Cells
from truelift.data import ages
from truelift.data.features import Features
from truelift.data.layout import Layout
from truelift.data.rows import FOLDS, Rows
from truelift.display import Block, Shown
from truelift.feedback import InputError, counted, expect, quoted
from truelift.files import PathLike
from truelift.models import archive
from truelift.models.method import Method, Predictor, Ranking, by_fold, cross_fit, in_chunks
from truelift.models.orders import OrderValues
from truelift.models.payouts import Payouts
from truelift.models.unlearned import Unlearned
from truelift.models.watermark import Watermark


@dataclass(frozen=True)
class Fold:
    """What was learned without one fold of the log."""

    chances: Predictor
    orders: OrderValues | None

    def __call__(self, x: Features) -> Array:
        cells = self.chances.predict(x)
        return (cells.with_order_values(self.orders(x)) if self.orders else cells).values


def learn_folds(method: Method, rows: Rows, layout: Layout) -> list[Fold]:
    """For each fold, the chances and any order values, learned from the other folds."""
    orders: list[OrderValues | None] = [None] * FOLDS
    if rows.revenue is not None:
        orders[:] = cross_fit(
            lambda training, rng: OrderValues.learn(training, layout, rng),
            rows,
            layout.seed,
            "Learning order values",
        )
    return list(map(Fold, method.learn_folds(rows, layout), orders))


@dataclass(frozen=True, repr=False)
class Model(Shown):
    """A method fitted to a campaign, once for each fold. Make one with `fit` or `load`.

    `arm_rows` counts the log's rows in each arm. `order_spread` is the mean square of an order's
    value over the square of its mean. `payouts` corrects a plan's spend, and `watermark` recognises
    the log; a format 1 file has neither.
    """

    method: str
    ranking: Ranking
    layout: Layout
    folds: list[Fold]
    arm_rows: list[int]
    order_spread: float
    payouts: Payouts | None = None
    watermark: Watermark | None = None

    @property
    def offers(self) -> list[str]:
        """The offers' labels, in the order of the predictions' columns."""
        return self.layout.arms.offers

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
    def fits(self) -> list[Callable[[Features], Array]]:
        """Each fold's predictions, which take a value that it never learned as an average one."""
        unlearned = Unlearned.of(self.layout.encoder)
        return [unlearned.averaging(fold) for fold in self.folds]

    def predict(self, x: Features) -> Cells:
        """For new rows, once encoded: the mean of the folds' predictions."""
        expect(x, Features, "To score a table, call score(model, table).")
        return _rounded(in_chunks(lambda part: sum(f(part) for f in self.fits) / len(self.folds), x))

    def held_out(self, rows: Rows) -> Cells:
        """For rows of a log: each from the fit that cannot have seen it."""
        return _rounded(by_fold(self.fits, rows))

    def save(self, path: PathLike) -> None:
        """Write the model file, whole or not at all."""
        archive.write(path, "model", self)

    def blocks(self) -> list[Block]:
        arms = self.layout.arms
        return [
            Block(
                f"Model {self.method!r}, fitted on {counted(sum(self.arm_rows))}",
                notes=[
                    f"Offers: {quoted(sorted(arms.offers), 20)}, against the control {arms.control!r}",
                    f"Aim: to {self.layout.roles.aim}",
                    f"Features: {quoted(self.features, 60) or 'none'}",
                ],
            )
        ]


def _rounded(values: Array) -> Cells:
    """To 30 bits. That drops what varies with the size of a batch, so equal rows stay equal."""
    fraction, exponent = np.frexp(values)
    return Cells(np.ldexp(np.floor(fraction * 2.0**30 + 0.25), exponent - 30))


def fitted(model: Model) -> Model:
    return expect(model, Model, "The model comes first: get one from fit(campaign) or load(path).")


def load(path: PathLike) -> Model:
    """Open a model file. Nothing in it is ever run."""
    return archive.read(path, "model", Model)
