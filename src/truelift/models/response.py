"""How people respond to an offer, as the functions that the default model learns.

    P(engage | sent)        = k = sigmoid(take)
    P(buy | not sent)       = sigmoid(base)
    P(buy | sent, ignored)  = sigmoid(base + direct - k * selection)
    P(buy | sent, engaged)  = sigmoid(base + direct + gain)

With `direct = 0` this is the five strata: those who ignore the offer buy less only because the
keener buyers engaged. `direct` is whatever the message does by itself, and has a sparse prior. With several
offers, `take`, `gain` and `direct` are each a shared function plus one for each offer.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit

from truelift.arrays import Array, by_column, compiled
from truelift.encoding.features import Features
from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.means import YES_OR_NO, Means
from truelift.models.engine.priors import EFFORTS, ID_RANK, Effort
from truelift.models.engine.problem import Head, Problem, loadings
from truelift.models.engine.stages import Stages, Training, fit_stages


def by_offer(arm: Array, offers: int) -> dict[int, Array]:
    """The rows of each offer, where there are several to tell apart."""
    return {offer: arm == offer for offer in range(1, offers + 1) if offers > 1}


def taking(arm: Array, offers: int) -> list[Head]:
    offer_heads = [Head(f"take {offer}", rows) for offer, rows in by_offer(arm, offers).items()]
    return [Head("take", arm > 0, rank=ID_RANK), *offer_heads]


def buying(arm: Array, engaged: Array, k: Array | None, offers: int) -> list[Head]:
    """Without `k`, nobody can ignore the offer."""
    sent, arms = arm > 0, by_offer(arm, offers).items()
    base, gain = Head("base", np.ones(len(arm)), rank=ID_RANK), Head("gain", engaged, rank=ID_RANK)
    gains = [Head(f"gain {offer}", engaged & rows) for offer, rows in arms]
    if k is None:
        return [base, gain, *gains]
    direct, selection = Head("direct", sent, sparse=True), Head("selection", -k * (sent & ~engaged))
    directs = [Head(f"direct {offer}", rows, sparse=True) for offer, rows in arms]
    return [base, gain, direct, *gains, *directs, selection]


@dataclass(frozen=True)
class Response:
    """The fitted functions.

    `context` describes user-item pairs for the others: whether they buy when they ignore the offer,
    whether they buy unsent, and how much of their buying the offer accounts for.
    """

    context: list[Stages]
    take: Stages | None
    buy: Stages
    offers: int

    @classmethod
    def learn(
        cls, rows: Rows, layout: Layout, rng: np.random.Generator, effort: Effort = EFFORTS["fast"]
    ) -> Response:
        data, offers, sent = Training.of(layout.encoder, rows.x), len(layout.arms.offers), rows.arm > 0
        context, take, k, ignored = [], None, None, sent & ~rows.engaged
        questions = (ignored, rows.bought), (~sent, rows.bought), (rows.bought & ~ignored, sent)
        for among, answer in questions if data.paired else ():
            if among.any():
                problem = Problem.of([Head("context", among, rank=ID_RANK)], answer, rows.weight)
                stages, data, _ = fit_stages(data, problem, EFFORTS["fast"], rng)
                context.append(stages)
        if layout.roles.engagement:
            problem = Problem.of(taking(rows.arm, offers), rows.engaged, rows.weight)
            take, data, heads = fit_stages(data, problem, effort, rng)
            k = expit((heads.T * problem.loading).sum(axis=0))
        problem = Problem.of(buying(rows.arm, rows.engaged, k, offers), rows.bought, rows.weight)
        return cls(context, take, fit_stages(data, problem, effort, rng, last=True).stages, offers)

    @cached_property
    def _loadings(self) -> list[Array]:
        """For each offer: of taking it, of buying without using it (less `selection`), and with."""
        arm, k = np.arange(1, self.offers + 1), np.zeros(self.offers) if self.take else None
        heads = taking(arm, self.offers), *(buying(arm, used, k, self.offers) for used in (arm < 0, arm > 0))
        return [loadings(part).astype(float) for part in heads]

    def predict(self, x: Features) -> Means:
        for stages in self.context:
            _, x = stages(x)
        take = np.empty((len(x), 0))
        if self.take:
            take, x = self.take(x)
        return Means(YES_OR_NO, _means(by_column(take), by_column(self.buy(x)[0]), *self._loadings).T)


@compiled
def _means(take: Array, buy: Array, taking: Array, ignoring: Array, engaging: Array) -> Array:
    """The four equations, from heads shaped (heads, rows). With no `take` heads, everyone engages."""

    def link(heads: Array, loading: Array, offer: int, row: int) -> float:
        total = 0.0
        for head in range(len(heads)):
            total += heads[head, row] * loading[head, offer]
        return total

    def logistic(z: float) -> float:
        return 1 / (1 + math.exp(-z))

    means = np.zeros((3, 1 + taking.shape[1], buy.shape[1]))
    engaged, outcome, engaged_outcome = means[0], means[1], means[2]
    for row in range(buy.shape[1]):
        outcome[0, row] = logistic(buy[0, row])
        for offer in range(taking.shape[1]):
            k = logistic(link(take, taking, offer, row)) if len(take) else 1.0
            if_ignored = logistic(link(buy, ignoring, offer, row) - k * buy[-1, row])
            if_engaged = logistic(link(buy, engaging, offer, row))
            engaged[1 + offer, row] = k
            engaged_outcome[1 + offer, row] = k * if_engaged
            outcome[1 + offer, row] = (1 - k) * if_ignored + k * if_engaged
    return means
