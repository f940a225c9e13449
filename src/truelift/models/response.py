"""How people respond to an offer, as the functions that the default model learns.

    P(engage | sent)        = k = sigmoid(take)
    P(buy | not sent)       = sigmoid(base)
    P(buy | sent, ignored)  = sigmoid(base + direct - k * selection)
    P(buy | sent, engaged)  = sigmoid(base + direct + gain)

With `direct = 0` this is the five strata: those who ignore the offer buy less only because the
keener buyers engaged. `direct` is whatever the message does by itself, and is doubted. With several
offers, `take`, `gain` and `direct` are each a shared function plus one for each offer.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Encoder, Features
from truelift.encoding.rows import Rows
from truelift.five_strata import Chances
from truelift.models.engine.problem import Head, Problem, sigmoid
from truelift.models.engine.stack import EFFORTS, Effort, Stack, Training, fit_stack

MAIN, DOUBTED = Head(rank=12), Head(doubted=True)


def _by_offer(arm: Array, offers: int) -> list[Array]:
    return [arm == offer for offer in range(1, offers + 1) if offers > 1]


def taking(arm: Array, offers: int) -> Array:
    """The loadings of `take`."""
    return np.array([arm > 0, *_by_offer(arm, offers)], np.float32)


def buying(arm: Array, engaged: Array, k: Array | None, offers: int) -> Array:
    """The loadings of `base`, `gain` and, where people can ignore the offer, `direct` and `selection`."""
    sent, own = arm > 0, _by_offer(arm, offers)
    loading = [np.ones(len(arm)), engaged]
    loading += [] if k is None else [sent]
    loading += [engaged & each for each in own]
    loading += [] if k is None else [*own, -k * (sent & ~engaged)]
    return np.array(loading, np.float32)


@dataclass(frozen=True)
class Response:
    """The fitted functions, as chances.

    `context` describes user-item pairs for the others: whether they buy when they ignore the offer,
    whether they buy unsent, and how much of their buying the offer accounts for.
    """

    context: list[Stack]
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
        effort: Effort,
        rng: np.random.Generator,
    ) -> Response:
        data, weight, sent = (Training.of(encoder, rows.x), rows.weight.astype(np.float32), rows.arm > 0)
        context, take, k = [], None, None
        ignored = sent & ~rows.engaged
        questions = (ignored, rows.bought), (~sent, rows.bought), (rows.bought & ~ignored, sent)
        for among, answer in questions if data.paired else ():
            if among.any():
                problem = Problem([MAIN], among[None].astype(np.float32), answer, weight)
                stack, data, _ = fit_stack(data, problem, EFFORTS["fast"], rng)
                context.append(stack)
        each = len(_by_offer(rows.arm[:0], offers))
        if engagement:
            problem = Problem([MAIN, *[Head()] * each], taking(rows.arm, offers), rows.engaged, weight)
            take, data, f = fit_stack(data, problem, effort, rng)
            k = sigmoid((f.T * problem.loading).sum(axis=0))
        heads = [
            MAIN,
            MAIN,
            *[DOUBTED] * engagement,
            *[Head()] * each,
            *[*[DOUBTED] * each, Head()] * engagement,
        ]
        problem = Problem(heads, buying(rows.arm, rows.engaged, k, offers), rows.bought, weight)
        return cls(context, take, fit_stack(data, problem, effort, rng, last=True)[0], offers)

    @cached_property
    def _loadings(self) -> tuple[Array, Array, Array]:
        """For each offer: of taking it, of buying without using it (less `selection`), and with."""
        arm, k = np.arange(1, self.offers + 1), np.zeros(self.offers) if self.take else None
        return (
            taking(arm, self.offers),
            buying(arm, arm < 0, k, self.offers),
            buying(arm, arm > 0, k, self.offers),
        )

    def predict(self, x: Features) -> Chances:
        takes, ignores, engages = self._loadings
        for stack in self.context:
            _, x = stack(x)
        if self.take:
            f, x = self.take(x)
            k = sigmoid(f @ takes)
        else:
            k = np.ones((len(x), 1))
        f, _ = self.buy(x)
        chances = sigmoid(np.concatenate([f[:, :1], f @ ignores - k * f[:, -1:], f @ engages], axis=1))
        mu0, ignoring, engaging = (
            chances[:, :1],
            chances[:, 1 : 1 + self.offers],
            chances[:, 1 + self.offers :],
        )
        return Chances(mu0, (1 - k) * ignoring, k * (1 - engaging), k * engaging)
