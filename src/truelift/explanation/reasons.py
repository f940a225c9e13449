"""For each row: the features that most move its profit, in words, and an interval for its uplift.

The interval is an approximation, as any must be: no row is seen both sent and unsent. Its constants were
chosen on simulated campaigns, and `benchmarks/row_intervals.py` measures its coverage on others.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.encoding.features import Features
from truelift.explanation.drivers import Background, Driver, Z, measured, with_values
from truelift.means import OUTCOME, Means
from truelift.models.evidence import Evidence
from truelift.models.model import Model
from truelift.policy.audience import output
from truelift.policy.candidates import of_offer
from truelift.policy.valuation import Valuation, amounts
from truelift.spelling import values
from truelift.spelling.values import Reading

REASONS = 3
_FEATURES, _STAND_INS = 6, 4
_NEGLIGIBLE = 0.05  # Of the reliance on the leading feature.
# A row's squared error is about these multiples of: its own jackknife variance over the folds' fits; the
# mean of that; the variance of the average uplift; and the square of its own uplift.
_OWN, _USUAL, _AVERAGE, _RELATIVE = 0.5, 0.5, 1.0, 0.05


def _fits(model: Model, valuation: Valuation, x: Features) -> tuple[Means, Array]:
    """The mean of the folds' fits, and the jackknife variance of its uplift."""
    fits = model.by_fit(x)
    uplifts = np.array([valuation.menu.effect(fit, OUTCOME) for fit in fits])
    return Means(model.quantities, np.mean([fit.values for fit in fits], axis=0)), (
        len(fits) - 1
    ) * uplifts.var(axis=0)


def _noise(means: Means) -> Array:
    """About in proportion to the variance of each row's outcome."""
    outcome = means.by_arm(OUTCOME).mean(axis=1, keepdims=True)
    return outcome**2 if means.numeric else outcome * (1 - outcome)


@dataclass(frozen=True)
class Reasons:
    """The work on one raw frame.

    Attributes:
        stand_ins: For each leading feature, rows that hold typical values of it.
        typical: The mean of each amount.
        floor: For each offer, the part of the squared error that a row of `usual_noise` has in any case.
    """

    model: Model
    valuation: Valuation
    reading: Reading
    ids: list[str]
    stand_ins: dict[str, Features]
    typical: dict[str, float]
    negligible: float
    floor: Array
    usual_noise: float

    @classmethod
    def of(
        cls,
        background: Background,
        evidence: Evidence,
        drivers: list[Driver],
        reading: Reading,
        ids: list[str],
    ) -> Reasons:
        model, x = background.model, background.x
        negligible = _NEGLIGIBLE * max((driver.reliance["profit"] for driver in drivers), default=0.0)
        bins = dict(zip((column.name for column in model.layout.encoder.binned), x.bins.T, strict=True))
        middles = ((np.arange(_STAND_INS) + 0.5) / _STAND_INS * len(x)).astype(int)
        stand_ins = {
            driver.feature: x[bins.get(driver.feature, np.zeros(len(x))).argsort(kind="stable")[middles]]
            for driver in drivers[:_FEATURES]
            if driver.reliance["profit"] > negligible
        }
        means, jackknife = _fits(model, background.valuation, x)
        floor = _USUAL * jackknife.mean(axis=0) + _AVERAGE * background.overall(evidence) ** 2
        typical = {name: float(amount.mean()) for name, amount in background.amounts.items()}
        return cls(
            model,
            background.valuation,
            reading,
            ids,
            stand_ins,
            typical,
            negligible,
            floor,
            float(_noise(means).mean()),
        )

    def __call__(self, frame: pl.DataFrame) -> pl.DataFrame:
        valuation, x = self.valuation, self.model.layout.encoder.encode(frame, self.reading)
        (means, jackknife), given = (
            _fits(self.model, valuation, x),
            amounts(frame, valuation.incentive, self.reading),
        )
        uplifts, profits = measured(valuation, means, given)
        offer = profits.argmax(axis=1) + 1
        floor = self.floor * (1 + _noise(means) / max(self.usual_noise, 1e-300)) / 2
        variance = _OWN * jackknife + floor + _RELATIVE * uplifts**2
        uplift, profit, reach = (
            of_offer(matrix, offer) for matrix in (uplifts, profits, Z * np.sqrt(variance))
        )
        most = np.inf if means.numeric else 1.0
        columns: dict[str, Array | pl.Series] = {
            **valuation.menu.decided(offer),
            "profit": profit,
            "uplift": uplift,
        }
        columns |= {
            "uplift_low": (uplift - reach).clip(min=-most),
            "uplift_high": (uplift + reach).clip(max=most),
        }
        moves = [profit - self._without(name, x, given, offer) for name in self.stand_ins]
        return output(
            frame, self.ids, columns | self._worded(frame, np.reshape(moves, (len(moves), len(frame))))
        )

    def _without(self, name: str, x: Features, given: Mapping[str, Array], offer: Array) -> Array:
        """Each row's profit if it were typical in one feature."""
        given = {n: np.full(len(x), self.typical[n]) if n == name else amount for n, amount in given.items()}
        typical = (
            with_values(x, self.model, name, self.stand_ins[name][k : k + 1]) for k in range(_STAND_INS)
        )
        profits = [self.valuation.money(self.model.predict(rows), given).profit for rows in typical]
        return of_offer(np.mean(profits, axis=0), offer)

    def _worded(self, frame: pl.DataFrame, moves: Array) -> dict[str, pl.Series]:
        """Such as `Profit is up 0.84, as recency is 212`. Our words come first, so none is a formula."""
        sentences = [
            pl.select(
                pl.when(pl.lit(pl.Series(abs(move) > self.negligible))).then(
                    pl.concat_str(
                        pl.lit(pl.Series(["Profit is down ", "Profit is up "]).gather((move > 0) * 1)),
                        pl.lit(values.text(pl.Series(abs(move)).round_sig_figs(2))),
                        pl.lit(f", as {name} is "),
                        pl.lit(_shown(frame[name])),
                    )
                )
            ).to_series()
            for name, move in zip(self.stand_ins, moves, strict=True)
        ]
        blank = pl.Series([None] * len(frame), dtype=pl.String)
        every, order = (
            pl.concat([*sentences, *[blank] * REASONS]),
            np.argsort(-abs(moves), axis=0, kind="stable"),
        )
        order = np.vstack([order, np.full((REASONS, len(frame)), len(moves))])
        return {
            f"reason_{k + 1}": every.gather(order[k] * len(frame) + np.arange(len(frame)))
            for k in range(REASONS)
        }


def _shown(column: pl.Series) -> pl.Series:
    short = column.cast(pl.Float64).round_sig_figs(6) if column.dtype.is_float() else column
    return values.text(short).fill_null("blank")
