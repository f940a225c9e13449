"""How far to trust each term of a regression, learned from the terms themselves.

Terms come in families. In each, effects are drawn from a mixture of normals, from nothing at all
to large, whose weights are estimated. A family of mostly useless terms then shrinks hard, and one of
many small real effects shrinks gently, with no setting to tune and no rows held out.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from truelift.cells import Array
from truelift.tmpknobs import K

FLAT = -1  # The family of terms that are never shrunk.
_SPREADS = np.array([0, 0.02, 0.05, 0.12, 0.3, 0.8, 2.0])
_SLAB = np.array([0, 0.15, 0.25, 0.25, 0.2, 0.1, 0.05])
_LEAST = 1e-8


@dataclass(frozen=True)
class Families:
    """For each term its `family`, and how many `tries` it took to find. For each family, the `belief`
    that a term matters, and how many of its candidates were `passed_over`."""

    family: Array
    tries: Array
    belief: Array
    passed_over: Array


def shrink(
    gram: Array, moment: Array, families: Families, variance: Array, rounds: int = 12
) -> tuple[Array, Array, Array]:
    """The weights that solve `gram @ w = moment` under the prior, their prior variances, and their
    chances of mattering. `variance` is where to start from."""
    free, family = families.family == FLAT, families.family
    belief = families.belief[:, None]
    guess = K("hyper", 8.0) * (
        belief * (lambda s: s / s.sum())(_SLAB * K("tilt", 0.7) ** np.arange(7))
        + (1 - belief) * (_SPREADS == 0)
    )
    member = (family == np.arange(len(belief))[:, None]).astype(float)
    mixture, variance = guess / guess.sum(axis=1, keepdims=True), np.where(free, 25, variance)
    for _ in range(rounds):
        covariance = np.linalg.inv(gram + np.diag(1 / variance))
        # What the data says of each term, allowing for all the others but not for its own prior.
        fixed = np.einsum("ij,ij->i", covariance, gram).clip(1e-12)
        estimate, noise = covariance @ moment / fixed, np.diag(covariance) / fixed
        total = _SPREADS**2 + noise[:, None]
        evidence = -0.5 * (np.log(total) + estimate[:, None] ** 2 / total)
        evidence[:, 0] += np.log(families.tries)
        evidence = np.exp(evidence - evidence.max(axis=1, keepdims=True))
        # An effect too small for the data to see cannot have been ruled out by passing it over.
        typical = member @ np.log(noise) / member.sum(axis=1).clip(1)
        unseen = 1 / np.sqrt(1 + K("unseen", 0.5) * _SPREADS**2 / np.exp(typical)[:, None])
        for _ in range(4):
            chances = evidence * mixture[family] + 1e-300
            chances /= chances.sum(axis=1, keepdims=True)
            rest = mixture * unseen
            rest *= (families.passed_over / rest.sum(axis=1))[:, None]
            mixture = guess + member @ chances + rest
            mixture /= mixture.sum(axis=1, keepdims=True)
        kept = (chances * _SPREADS**2 / total).sum(axis=1)
        wanted = (noise * kept / (1 - kept + 1e-12)).clip(_LEAST, 25)
        variance = np.where(free, variance, np.sqrt(variance * wanted))
    weights = np.linalg.solve(gram + np.diag(1 / variance), moment)
    return weights, variance, np.where(free, 1, variance / (variance + noise))
