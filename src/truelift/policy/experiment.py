"""A plan that is also the next experiment: some rows are held out, and some get a random offer."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real

import numpy as np

from truelift.cells import Array
from truelift.feedback import InputError
from truelift.hashing import mix, uniform
from truelift.policy.candidates import place_within


@dataclass(frozen=True)
class Lots:
    """For each row: whether it `follows` the plan, else its `forced` offer; and its chance to be explored."""

    follows: Array
    forced: Array
    explored: Array


@dataclass(frozen=True)
class Experiment:
    """`by_user` draws one lot for all of a person's rows. `seed` differs from model to model."""

    holdout: float
    explore: float
    offers: int
    per_user: int | None
    by_user: bool
    seed: int

    def __post_init__(self) -> None:
        shares = self.holdout, self.explore
        if not (all(isinstance(s, Real) and s >= 0.0 for s in shares) and sum(shares) <= 1):
            raise InputError(
                "The holdout and the share explored must come to between 0 and 1. For 5%, give 0.05."
            )

    def __bool__(self) -> bool:
        return bool(self.holdout or self.explore)

    def draw(self, keys: Array, users: Array) -> Lots:
        lot = uniform(users if self.by_user else keys, self.seed, "lot")
        forced = (1 + uniform(keys, self.seed, "offer") * self.offers).astype(np.int8)
        forced *= lot < self.explore
        explored = np.full(len(keys), float(self.explore))
        if self.per_user:
            twins = mix(keys, place_within(keys, lot))  # Identical rows need draws of their own.
            forced *= place_within(users, uniform(twins, self.seed, "cap")) < self.per_user
            _, owner, sizes = np.unique(users, return_inverse=True, return_counts=True)
            explored *= np.minimum(1, self.per_user / sizes[owner])
        return Lots(lot >= self.explore + self.holdout, forced, explored)

    def propensities(self, lots: Lots, planned: Array) -> Array:
        """Each row's chance of each offer."""
        follows = planned[:, None] == np.arange(1, self.offers + 1)
        return lots.explored[:, None] / self.offers + (1 - self.holdout - self.explore) * follows
