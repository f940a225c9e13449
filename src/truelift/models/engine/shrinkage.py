"""How far to trust each term of a regression, learned from the terms themselves.

Terms come in families. In each, effects are drawn from a mixture of normals, from nothing at all
to large, whose weights are estimated. A family of mostly useless terms then shrinks hard, and one of
many small real effects shrinks gently, with no setting to tune and no rows held out.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from truelift.arrays import Array

FLAT = -1  # The family of terms that are never shrunk.
_VARIANCES = np.array([0, 0.02, 0.05, 0.12, 0.3, 0.8, 2.0]) ** 2
_IF_REAL = np.array([0, 0.28, 0.32, 0.22, 0.12, 0.045, 0.015])
_PRIOR_TERMS = 8  # A family's belief counts for this many terms.
_WIDEST, _ROUNDS = 25, 6


@dataclass(frozen=True)
class Families:
    """For each term, its `family` and how many `tries` it took to find. For each family, the `belief`
    that a term matters, and how many of its candidates were `passed_over`."""

    family: Array
    tries: Array
    belief: Array
    passed_over: Array


def shrink(gram: Array, moment: Array, families: Families, variance: Array) -> tuple[Array, Array]:
    """For the regression `gram @ w = moment`: each term's prior variance, and the share of it that is kept.

    A normal prior with that variance shrinks the term as its family's mixture would. `variance` is
    where to start from.
    """
    family, belief = families.family, families.belief[:, None]
    flat, member = family == FLAT, (family == np.arange(len(belief))[:, None]).astype(float)
    mixture = belief * _IF_REAL + (1 - belief) * (_VARIANCES == 0)
    guess, variance = _PRIOR_TERMS * mixture, np.where(flat, _WIDEST, variance)
    for _ in range(_ROUNDS):
        covariance = np.linalg.inv(gram + np.diag(1 / variance))
        # What the data says of each term, allowing for all the others but not for its own prior.
        fixed = np.maximum(np.einsum("ij,ij->i", covariance, gram), 1e-12)
        estimate, noise = covariance @ moment / fixed, np.diag(covariance) / fixed
        total = _VARIANCES + noise[:, None]
        evidence = -0.5 * (np.log(total) + estimate[:, None] ** 2 / total)
        evidence[:, 0] += np.log(families.tries)
        evidence = np.exp(evidence - evidence.max(axis=1, keepdims=True))
        # Passing a candidate over rules out only the effects that the data could have seen.
        typical = np.exp(member @ np.log(noise) / np.maximum(member.sum(axis=1), 1))
        unseen = 1 / np.sqrt(1 + 0.5 * _VARIANCES / typical[:, None])
        for _ in range(4):
            chances = _shares(evidence * mixture[family] + 1e-300)
            mixture = _shares(
                guess + member @ chances + families.passed_over[:, None] * _shares(mixture * unseen)
            )
        kept = (chances * _VARIANCES / total).sum(axis=1)
        wanted = np.clip(noise * kept / (1 - kept + 1e-12), 1e-8, _WIDEST)
        variance = np.where(flat, variance, np.sqrt(variance * wanted))
    return variance, np.where(flat, 1, variance / (variance + noise))


def _shares(weights: Array) -> Array:
    return weights / weights.sum(axis=1, keepdims=True)
