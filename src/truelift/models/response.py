"""How people respond to an offer, as the functions that the default model learns.

    P(engage | sent)          = k = sigmoid(take)
    P(buy | not sent)         = sigmoid(base)
    P(buy | sent, ignored)    = sigmoid(base + direct - k * selection)
    P(buy | sent, engaged)    = sigmoid(base + direct + gain)

With `direct = 0` this is the five strata: those who ignore the offer buy less only because the
keener buyers engaged. `direct` is whatever the message does by itself, and is doubted.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from truelift.cells import Array, Cells
from truelift.data.features import Encoder, Features
from truelift.data.rows import Rows
from truelift.models.engine.problem import Head, Problem, sigmoid
from truelift.models.engine.stack import Stack, Training, fit_stack
from truelift.tmpknobs import K

BASE, GAIN, DIRECT, SELECTION = range(4)


def _by_offer(arm: Array, offers: int) -> list[Array]:
    """With several offers, each departs from what they share, as far as the data shows."""
    return [arm == offer for offer in range(1, offers + 1) if offers > 1]


def taking(arm: Array, offers: int) -> Array:
    return np.array([arm > 0, *_by_offer(arm, offers)], np.float32)


def buying(arm: Array, engaged: Array, k: Array | None, offers: int) -> Array:
    sent, own = arm > 0, _by_offer(arm, offers)
    loading = [np.ones(len(arm)), engaged, *(engaged & each for each in own)]
    if k is not None:
        loading += [sent, *own, sent * (engaged - k) if K("ck", 0) else -k * (sent & ~engaged)]
    return np.array(loading, np.float32)


@dataclass(frozen=True)
class Response:
    """The fitted functions, as cells. `sent` is there only to describe user-item pairs."""

    sent: Stack | None
    take: Stack | None
    buy: Stack
    offers: int

    @classmethod
    def learn(
        cls,
        rows: Rows,
        encoder: Encoder,
        offers: int,
        engagement: bool,
        effort: float,
        rng: np.random.Generator,
    ) -> Response:
        data, weight = Training.of(encoder, rows.x), rows.weight.astype(np.float32)
        sent = take = k = None
        departures = [Head(doubted=K("od", 0) > 0)] * (offers * (offers > 1))
        rank = int(K("rank", 6))
        if data.paired and K("sent", 1):
            problem = Problem(
                [Head(rank=int(K("srank", 6)))],
                np.ones((1, len(rows)), np.float32),
                rows.arm > 0,
                weight,
            )
            sent, data, _ = fit_stack(data, problem, effort, rng)
        if engagement:
            problem = Problem(
                [Head(rank=rank), *departures], taking(rows.arm, offers), rows.engaged, weight
            )
            take, data, f = fit_stack(data, problem, effort, rng)
            k = sigmoid((f.T * problem.loading).sum(axis=0))
        heads = [Head(rank=rank), Head(rank=rank), *departures]
        if engagement:
            heads += [Head(doubted=True)] * (1 + len(departures)) + [
                Head(doubted=K("sd", 0) > 0, belief=K("sbel", 1))
            ]
        problem = Problem(heads, buying(rows.arm, rows.engaged, k, offers), rows.bought, weight)
        return cls(sent, take, fit_stack(data, problem, effort, rng, last=True)[0], offers)

    @cached_property
    def _loadings(self) -> tuple[Array, Array, Array]:
        arm, k = np.arange(1, self.offers + 1), np.zeros(self.offers) if self.take else None
        return (
            taking(arm, self.offers),
            buying(arm, arm < 0, k, self.offers),
            buying(arm, arm > 0, k, self.offers),
        )

    def predict(self, x: Features) -> Cells:
        takes, ignores, engages = self._loadings
        if self.sent:
            _, x = self.sent(x)
        if self.take:
            f, x = self.take(x)
            k = sigmoid(f @ takes)
        else:
            k = np.ones((len(x), 1))
        f, _ = self.buy(x)
        ignoring, engaging = (
            sigmoid(f @ ignores - k * f[:, -1:]),
            sigmoid(f @ engages - k * f[:, -1:] * (K("ck", 0) * bool(self.take))),
        )
        return Cells.of(sigmoid(f[:, 0]), (1 - k) * ignoring, k * (1 - engaging), k * engaging)
