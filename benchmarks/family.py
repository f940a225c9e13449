"""The simulated campaigns on which the default model is chosen and compared. A sale earns 1."""

from dataclasses import dataclass

import numpy as np

from truelift.arrays import Array
from truelift.datasets.simulator import Scenario, Simulation, simulate
from truelift.five_strata import Chances


@dataclass(frozen=True, kw_only=True)
class Terms:
    cost: float = 0.35
    budget: float = 0.3
    cash: bool = False

    def costs(self, offers: int) -> Array:
        return self.cost * (1 + 0.4 * np.arange(offers))

    def profit(self, truth: Chances) -> Array:
        return truth.uplift - self.costs(truth.p11.shape[1]) * (truth.engagement if self.cash else truth.p11)

    def earned(self, scores: Array, truth: Chances) -> float:
        """The true profit a row of sending each row's best offer to the top of the scores."""
        best = scores.max(axis=1)
        shuffled = np.random.default_rng(0).random(len(best))
        top = np.lexsort((shuffled, -best))[: int(self.budget * len(best))]
        top = top[best[top] > 0]
        return float(self.profit(truth)[top, scores.argmax(axis=1)[top]].sum() / len(best))

    def regret(self, scores: Array, truth: Chances, best: Array | None = None) -> float:
        """The share missed of what the `best` scores earn, by default the true ones; with nothing to earn,
        the share of a blanket's loss."""
        attainable = self.earned(self.profit(truth) if best is None else best, truth)
        scale = attainable or -self.budget * self.profit(truth).mean()
        return (attainable - self.earned(scores, truth)) / scale


@dataclass(frozen=True)
class Case(Terms):
    scenario: Scenario

    def simulate(self, seed: int) -> tuple[Simulation, Array]:
        """The campaign, and the best possible scores on its audience."""
        world = simulate(self.scenario, seed=seed, audience=50_000)
        return world, self.profit(world.audience_truth)


FAMILY = {
    "waves": Case(Scenario(50_000)),
    "additive": Case(Scenario(50_000, shape="bumps", mechanism="additive")),
    "price-threshold": Case(Scenario(50_000, shape="linear", mechanism="price")),
    "skewed-counts": Case(Scenario(50_000, shape="bumps", skewed=True, treated=0.8)),
    "wide": Case(Scenario(30_000, features=120, shape="trees")),
    "three-segments": Case(Scenario(20_000, shape="segments", mechanism="additive")),
    "tiny": Case(Scenario(2_000, shape="linear", buy_rate=0.2, take_rate=0.4)),
    "no-effect": Case(Scenario(20_000, effect=0)),
    "three-offers": Case(Scenario(60_000, offers=3, treated=0.75), cost=0.25),
    "no-engagement": Case(Scenario(50_000, engagement=False, effect=0.5), cost=0.2),
    "no-engagement-steps": Case(
        Scenario(50_000, shape="trees", mechanism="additive", engagement=False, effect=0.4), cost=0.2
    ),
    "observational-cash": Case(Scenario(50_000, shape="trees", confounding=1), cost=0.1, cash=True),
    "reminder": Case(Scenario(50_000, shape="trees", reminder=0.03, take_rate=0.1)),
    "sleeping-dogs": Case(Scenario(50_000, shape="bumps", annoyance=0.5), cost=0.2, budget=0.6),
    "ids": Case(Scenario(120_000, shape="ids", buy_rate=0.2, take_rate=0.35)),
}
