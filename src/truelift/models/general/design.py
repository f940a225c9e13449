"""Which functions of the features make up a row's link, in each arm, with and without engaging.

    link = base + engaged * depth * gain + sent * direct + (engaged - k) * selection

`k` is the chance of engaging in that arm. So `selection`, by which keener people engage more, moves no arm's
mean, and only `gain` and `direct` are effects. `depth` is one curve for everyone, and is 1 without doses.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from truelift.arrays import Array
from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.models.engine import priors
from truelift.models.engine.problem import Head, loadings
from truelift.models.response import by_offer


@dataclass(frozen=True)
class Design:
    """The heads of one response.

    Attributes:
        depth: Of each arm, the control first.
        doses: Whether the arms are the knots of a dose.
        optional: Whether a row chooses to engage. Otherwise all who are sent an offer count as engaged.
        controls: Whether the control's rows are learned from.
        crossover: Whether some of them engage.
    """

    depth: Array
    doses: bool
    optional: bool
    controls: bool
    crossover: bool

    @classmethod
    def of(cls, layout: Layout, *, optional: bool, controls: bool = True) -> Design:
        depth, doses = np.r_[0.0, np.ones(len(layout.arms.offers))], layout.arms.doses
        depth = _relative(doses.knots) ** priors.DOSE_POWER if doses else depth
        return cls(depth, bool(doses), optional, controls, optional and layout.controls_engage)

    @cached_property
    def _heads(self) -> list[Head]:
        """All but `selection`. Their loadings are for each arm without engaging, and then with."""
        engaged, arm = np.indices((2, len(self.depth))).reshape(2, -1)
        sent, depth = arm > 0, self.depth[arm]
        heads, used = [Head("base", np.ones(len(arm)), rank=priors.ID_RANK)], engaged * sent
        if self.controls:
            gain = engaged * depth if self.doses else engaged
            heads.append(Head("gain", gain, rank=priors.ID_RANK))
        elif self.doses:
            heads.append(Head("gain", used * (depth - self.depth[1:].mean())))
        if self.optional:
            heads.append(Head("direct", sent, sparse=True))
        if self.crossover:
            heads.append(Head("unsent use", engaged * ~sent, sparse=True))
        if self.doses:
            flat = [Head("any dose", used * (1 - depth), sparse=True)] if self.controls else []
            return [*heads, *flat, Head("bend", 2 * used * depth * (1 - depth), sparse=True)]
        offers = by_offer(arm, len(self.depth) - 1).items()
        heads += [Head(f"gain {offer}", engaged * rows) for offer, rows in offers]
        return heads + [Head(f"direct {offer}", rows, sparse=True) for offer, rows in offers if self.optional]

    @cached_property
    def _loadings(self) -> Array:
        """Shaped (engaged, arms, heads)."""
        return loadings(self._heads).T.astype(float).reshape(2, len(self.depth), -1)

    def engaged(self, rows: Rows) -> Array:
        return rows.engaged if self.optional else rows.arm > 0

    def heads(self, rows: Rows, k: Array) -> list[Head]:
        """With these rows' loadings. `k` is shaped (arms, rows)."""
        engaged = self.engaged(rows)
        heads = [
            head._replace(loading=np.where(engaged, rows.as_sent(table[1]), rows.as_sent(table[0])))
            for head, table in zip(self._heads, np.moveaxis(self._loadings, 2, 0), strict=True)
        ]
        selection = Head("selection", engaged - rows.as_sent(k.T), sparse=True)
        return [*heads, selection] if self.optional else heads

    def links(self, heads: Array, k: Array) -> tuple[Array, Array, Array]:
        """Ignoring the offer; engaging; and engaging if that did nothing. Each is shaped (arms, rows)."""
        ignoring, engaging = self._loadings @ heads.T[: len(self._heads)]
        if not self.optional:
            return ignoring, engaging, ignoring
        selection = heads[:, -1]
        return ignoring - k * selection, engaging + (1 - k) * selection, ignoring + (1 - k) * selection

    def refitted(
        self, rows: Rows, knots: list[float], gain: Array, gradient: Array, hessian: Array
    ) -> Design:
        """With the depth that a Newton step gives, under a smooth prior about the present one."""
        slopes = np.array([rows.as_sent(knot) for knot in np.eye(len(knots))[1:]]) * gain * self.engaged(rows)
        # The curve may change its size freely, since `gain` was fitted to the old one.
        dose = _relative(knots)
        kernel = np.exp(-(((dose[:, None] - dose) / priors.DOSE_SMOOTHNESS) ** 2) / 2)
        prior = priors.DOSE_SPREAD**2 * (kernel - np.outer(kernel[0], kernel[0]) + 0.02 * np.eye(len(dose)))
        prior = (prior + np.outer(self.depth, self.depth))[1:, 1:]
        information = (slopes * hessian) @ slopes.T
        step = -np.linalg.solve(information + np.linalg.inv(prior), slopes @ gradient)
        depth = np.r_[0, self.depth[1:] + step]
        return replace(self, depth=depth / abs(depth).max())


def _relative(knots: list[float]) -> Array:
    """From 0 at the control to 1 at the greatest dose."""
    return (np.array(knots) - knots[0]) / (knots[-1] - knots[0])
