"""A plan that is also the next experiment: some rows are held out, and some get a random offer."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real

import numpy as np

from truelift.arrays import Array
from truelift.feedback import InputError
from truelift.hashing import hash_rows, mix, uniform
from truelift.models.model import Model
from truelift.policy.candidates import place_within
from truelift.policy.valuation import Prospects, Valuation


@dataclass(frozen=True)
class Draws:
    """For each row: whether it `follows` the plan, else its `forced` offer; and its chance to be `explored`
    with each offer."""

    follows: Array
    forced: Array
    explored: Array


def check_shares(holdout: float, explore: float) -> None:
    if not (
        all(isinstance(share, Real) and share >= 0.0 for share in (holdout, explore))
        and holdout + explore <= 1
    ):
        raise InputError(
            "The holdout and the share explored must come to between 0 and 1. For 5%, give 0.05."
        )


@dataclass(frozen=True)
class Experiment:
    """`by_cluster` makes one draw for all the rows of a person or a cluster."""

    holdout: float
    explore: float
    offers: int
    per_user: int | None
    by_cluster: bool
    seed: int

    @classmethod
    def of(cls, model: Model, valuation: Valuation, holdout: float, explore: float) -> Experiment | None:
        """None where nothing is drawn. A refitted model draws anew, so nobody is held out for ever."""
        check_shares(holdout, explore)
        roles, per_user = model.layout.roles, valuation.budget.per_user
        seed = int(mix(hash_rows(np.array([model.arm_rows], "<i8")), valuation.seed)[0])
        by_cluster = bool(per_user or roles.cluster or not roles.user)
        experiment = cls(holdout, explore, len(valuation.offers), per_user, by_cluster, seed)
        return experiment if holdout or explore else None

    def lots(self, prospects: Prospects) -> tuple[Array, Array]:
        """For each row, from 0 to 1: a draw that explores it or holds it out, and one for its offer."""
        units = prospects.cluster if self.by_cluster else prospects.key
        return uniform(units, self.seed, "lot"), uniform(prospects.key, self.seed, "offer")

    def draw(self, prospects: Prospects) -> Draws:
        keys, people = prospects.key, prospects.person
        draws, picks = self.lots(prospects)
        allowed = np.ones((len(keys), self.offers), bool) if prospects.allowed is None else prospects.allowed
        choices = allowed.sum(axis=1)
        drawn = (picks * choices).astype(int)
        forced = (1 + (allowed.cumsum(axis=1) <= drawn[:, None]).sum(axis=1)).astype(np.int8)
        forced *= (draws < self.explore) & (choices > 0)
        explored = np.full(len(keys), float(self.explore))
        if self.per_user:
            twins = mix(keys, place_within(keys, draws))  # Identical rows need draws of their own.
            forced *= place_within(people, uniform(twins, self.seed, "cap")) < self.per_user
            _, owner, sizes = np.unique(people, return_inverse=True, return_counts=True)
            explored *= np.minimum(1, self.per_user / sizes[owner])
        return Draws(
            draws >= self.explore + self.holdout, forced, allowed * (explored / choices.clip(min=1))[:, None]
        )

    def propensities(self, draws: Draws, planned: Array) -> Array:
        """Each row's chance of each offer."""
        follows = planned[:, None] == np.arange(1, self.offers + 1)
        return draws.explored + (1 - self.holdout - self.explore) * follows
