"""A fitted model: the same for every method."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from truelift.cells import Array, Cells
from truelift.data.features import Features
from truelift.data.rows import Layout, Rows
from truelift.display import Block, Shown
from truelift.feedback import counted, expect, quoted
from truelift.files import PathLike
from truelift.models import archive
from truelift.models.method import Predictor, Ranking, by_fold, in_chunks
from truelift.models.orders import OrderValues


@dataclass(frozen=True)
class Fold:
    """What was learned without one fold of the log."""

    chances: Predictor
    orders: OrderValues | None

    def __call__(self, x: Features) -> Array:
        cells = self.chances.predict(x)
        return (cells.with_order_values(self.orders(x)) if self.orders else cells).values


@dataclass(frozen=True, repr=False)
class Model(Shown):
    """A method fitted to a campaign, once for each fold. Make one with `fit` or `load`.

    `arm_rows` counts the log's rows in each arm. `order_spread` is the mean square of an order's
    value over the square of its mean.
    """

    method: str
    ranking: Ranking
    layout: Layout
    folds: list[Fold]
    arm_rows: list[int]
    order_spread: float

    @property
    def offers(self) -> list[str]:
        """The offers' labels, in the order of the predictions' columns."""
        return self.layout.arms.offers

    @property
    def features(self) -> list[str]:
        """The columns that an audience must have."""
        return sorted(self.layout.encoder.names)

    def predict(self, x: Features) -> Cells:
        """For new rows, once encoded: the mean of the folds' predictions."""
        expect(x, Features, "To score a table, call score(model, table).")
        return _rounded(in_chunks(lambda part: sum(f(part) for f in self.folds) / len(self.folds), x))

    def held_out(self, rows: Rows) -> Cells:
        """For rows of a log: each from the fit that cannot have seen it."""
        return _rounded(by_fold([*self.folds], rows))

    def save(self, path: PathLike) -> None:
        """Write the model file, whole or not at all."""
        archive.write(path, "model", self)

    def blocks(self) -> list[Block]:
        arms = self.layout.arms
        return [
            Block(
                f"Model {self.method!r}, fitted on {counted(sum(self.arm_rows))}",
                notes=[
                    f"Offers: {quoted(sorted(arms.offers), 20)}, against {arms.control!r}",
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
