"""The features that drive uplift and profit: how far the model leans on each, and what held-out rows say."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from truelift.arrays import Array
from truelift.display import figure
from truelift.encoding.features import OTHER, Column, Features
from truelift.evaluation.moments import Estimate
from truelift.means import OUTCOME, Means
from truelift.models.evidence import GROUPS, Evidence, grouping
from truelift.models.model import Model
from truelift.policy.valuation import Valuation

Z = float(ndtri(0.975))
MEASURES = ("uplift", "profit")


@dataclass(frozen=True)
class Point:
    """A `share` of the log's people, who have these `values` of a feature. By measure: what was `predicted`
    for them, and what they showed when `held_out`."""

    values: str
    share: float
    predicted: dict[str, float]
    held_out: dict[str, Estimate]


@dataclass(frozen=True)
class Driver:
    """One feature. Each figure is given for `uplift` and for `profit`.

    Attributes:
        feature: Its column.
        reliance: How far a typical row's prediction moves with this feature, all others held still.
        gap: Among held-out rows: those whose value the model favours, minus the rest.
        curve: Along its values, with the other features as they came.
        confirmed: The measures whose gap is beyond chance, allowing for the number of features.

    Examples:
        >>> driver = tl.explain(model, coupon).drivers[0]
        >>> list(driver.reliance), round(sum(point.share for point in driver.curve), 1)
        (['uplift', 'profit'], 1.0)
    """

    feature: str
    reliance: dict[str, float]
    gap: dict[str, Estimate | None]
    curve: list[Point]
    confirmed: list[str]


def measured(valuation: Valuation, means: Means, amounts: Mapping[str, Array]) -> Array:
    """The `MEASURES`, shaped (measures, rows, offers)."""
    return np.array([valuation.menu.effect(means, OUTCOME), valuation.money(means, amounts).profit])


def with_values(x: Features, model: Model, name: str, donors: Features) -> Features:
    """The rows, with one feature taken from others."""
    encoder, bins, ids = model.layout.encoder, x.bins.copy(order="F"), x.ids.copy()
    for columns, ours, theirs in (encoder.binned, bins, donors.bins), (encoder.indexed, ids, donors.ids):
        places = [place for place, column in enumerate(columns) if column.name == name]
        ours[:, places] = theirs[:, places]
    return Features(bins, ids)


@dataclass(frozen=True)
class Background:
    """Some rows like those to be explained, and the one `offer`, from 0, that is best for them as a whole."""

    model: Model
    valuation: Valuation
    x: Features
    amounts: Mapping[str, Array]
    offer: int

    @classmethod
    def of(cls, model: Model, valuation: Valuation, x: Features, amounts: Mapping[str, Array]) -> Background:
        profit = valuation.money(model.predict(x), amounts).profit
        return cls(model, valuation, x, amounts, int(profit.clip(min=0).sum(axis=0).argmax()))

    def _measures(self, means: Means, amounts: Mapping[str, Array]) -> Array:
        return measured(self.valuation, means, amounts)[:, :, self.offer]

    def drivers(self, evidence: Evidence) -> list[Driver]:
        """Those that profit leans on most come first."""
        model, encoder = self.model, self.model.layout.encoder
        others, as_they_are = (
            np.roll(np.arange(len(self.x)), 1),
            self._measures(model.predict(self.x), self.amounts),
        )
        reliances = {}
        for name in encoder.names:
            amounts = {n: amount[others] if n == name else amount for n, amount in self.amounts.items()}
            swapped = self._measures(model.predict(with_values(self.x, model, name, self.x[others])), amounts)
            reliances[name] = np.sqrt(((swapped - as_they_are) ** 2).mean(axis=1) / 2)

        places, found = {column.name: place for place, column in enumerate(encoder.binned)}, []
        for rank, name in enumerate(sorted(reliances, key=lambda name: (-reliances[name][1], name)), 1):
            curve = self._curve(evidence, places[name]) if name in places else []
            gaps = {measure: _gap(curve, measure) for measure in MEASURES}
            # Earlier features get more of the chance of a false alarm, which comes to 5% over all.
            critical = -ndtri(0.05 / len(MEASURES) / (rank * (rank + 1)))
            confirmed = [
                m
                for m, gap in gaps.items()
                if gap and gap.estimate * Z > critical * (gap.high - gap.estimate)
            ]
            found.append(
                Driver(
                    name, dict(zip(MEASURES, reliances[name].tolist(), strict=True)), gaps, curve, confirmed
                )
            )
        return found

    def overall(self, evidence: Evidence) -> Array:
        """The standard error of each offer's average uplift."""
        place = self.model.quantities.index(OUTCOME)
        variances = evidence.covariances[-1, 0, :, place, place]
        mix = np.eye(len(variances) - 1) if self.valuation.menu.mix is None else self.valuation.menu.mix
        return np.sqrt(variances[0] + variances[1:] @ mix**2)

    def _curve(self, evidence: Evidence, place: int) -> list[Point]:
        column = self.model.layout.encoder.binned[place]
        group_of, points = grouping(column, evidence.groups), []
        for group in (group for group in (*range(1, GROUPS), 0) if evidence.shares[place, group]):
            like = group_of[self.x.bins[:, place]] == group
            amounts = {
                name: amount[like if like.any() else slice(None)].mean()
                for name, amount in self.amounts.items()
            }

            def measures(values: Array, amounts: Mapping[str, Array] = amounts) -> Array:
                return self._measures(Means(self.model.quantities, values), amounts)

            parts = (
                part[place, group].astype(float)
                for part in (evidence.predicted, evidence.residuals, evidence.covariances)
            )
            predicted, held_out = _with_intervals(measures, *parts)
            points.append(
                Point(
                    _values(column, group_of == group),
                    float(evidence.shares[place, group]),
                    predicted,
                    held_out,
                )
            )
        return points


def by_delta_method(
    measures: Callable[[Array], Array], predicted: Array, residuals: Array, covariances: Array
) -> tuple[Array, Array, Array]:
    """Some measures of a group of `Evidence`: as predicted, as held out, and the standard errors of that.

    It is exact but for a coupon that depends on each order's size.
    """
    steps = 1e-4 * (abs(predicted) + np.sqrt(np.einsum("aqq->aq", covariances)) + 1e-9)
    nudges = np.diag(steps.ravel()).reshape(-1, *predicted.shape)
    values = measures(np.concatenate([predicted[None], predicted + nudges]))
    slopes = (values[:, 1:] - values[:, :1]).reshape(-1, *predicted.shape) / steps
    errors = np.sqrt(np.einsum("maq,aqr,mar->m", slopes, covariances, slopes).clip(min=0))
    return values[:, 0], values[:, 0] + np.einsum("maq,aq->m", slopes, residuals), errors


def _with_intervals(
    measures: Callable[[Array], Array], *group: Array
) -> tuple[dict[str, float], dict[str, Estimate]]:
    predicted, means, errors = (part.tolist() for part in by_delta_method(measures, *group))
    estimates = (
        Estimate(mean, mean - Z * error, mean + Z * error) for mean, error in zip(means, errors, strict=True)
    )
    return dict(zip(MEASURES, predicted, strict=True)), dict(zip(MEASURES, estimates, strict=True))


def _gap(curve: list[Point], measure: str) -> Estimate | None:
    if len(curve) < 2:
        return None
    shares, predicted = np.array([(point.share, point.predicted[measure]) for point in curve]).T
    favoured = predicted > np.average(predicted, weights=shares)
    if favoured.all() or not favoured.any():
        return None
    contrast = shares * np.where(favoured, 1 / shares[favoured].sum(), -1 / shares[~favoured].sum())
    means, highs = np.array(
        [(point.held_out[measure].estimate, point.held_out[measure].high) for point in curve]
    ).T
    gap, reach = float(contrast @ means), float(np.linalg.norm(contrast * (highs - means)))
    return Estimate(gap, gap - reach, gap + reach)


def _values(column: Column, inside: Array) -> str:
    """A group of bins, in words."""
    bins = np.flatnonzero(inside)
    if inside[0]:
        return "blank"
    if column.edges is None:
        labels = [column.as_written((column.levels or [])[b - OTHER - 1]) for b in bins if b > OTHER]
        return (
            labels[0]
            if len(labels) == 1 and not (inside[OTHER] and np.asarray(column.shares)[OTHER])
            else "other"
        )
    if column.is_flag and list(column.span or ()) == [0, 1]:
        return "yes" if inside[2] else "no"
    least, most = column.span or (0.0, 0.0)
    edges = np.r_[least, column.edges, most]
    low, high = edges[bins[0] - 1], edges[bins[-1]]
    if whole := not (edges % 0.5).any():
        low, high = np.ceil(low + 0.25 * (bins[0] > 1)), np.floor(high - 0.25 * (bins[-1] < column.size - 1))

    def shown(value: float) -> str:
        if column.kind == "date":
            return str(dt.date(1970, 1, 1) + dt.timedelta(int(value)))
        return f"{value:,.0f}" if whole else figure(value)

    return (shown(low) if low == high else f"{shown(low)} to {shown(high)}") + " days ago" * (
        column.kind == "age"
    )
