"""Empirical Bayes shrinkage for the terms of a regression.

Terms come in families. In each, effects are drawn from a mixture of normals, from nothing at all
to large, whose weights are estimated. A family of mostly useless terms then shrinks hard, and one of
many small real effects shrinks gently, with no setting to tune and no rows held out.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from truelift.arrays import Array
from truelift.models.engine.priors import EFFECT_VARIANCES, FLAT_VARIANCE, PRIOR_TERMS, SLAB_WEIGHTS

FLAT = -1  # The family of terms that are never shrunk.
_ROUNDS, _EM_STEPS = 6, 4


class Families(NamedTuple):
    """For each term, its `family` and how many `tries` it took to find. For each family, the prior chance
    of `inclusion`, and how many of its candidates were `passed_over`."""

    family: Array
    tries: Array
    inclusion: Array
    passed_over: Array


def shrink(gram: Array, moment: Array, families: Families, variance: Array) -> tuple[Array, Array]:
    """For the regression `gram @ w = moment`: each term's prior variance, and its shrinkage factor.

    A normal prior with that variance shrinks the term as its family's mixture would. `variance` is
    where to start from.
    """
    family, inclusion = families.family, families.inclusion[:, None]
    flat, member = family == FLAT, (family == np.arange(len(inclusion))[:, None]).astype(float)
    mixture = inclusion * SLAB_WEIGHTS + (1 - inclusion) * (EFFECT_VARIANCES == 0)
    prior_counts, variance = PRIOR_TERMS * mixture, np.where(flat, FLAT_VARIANCE, variance)
    for _ in range(_ROUNDS):
        root = _inverse_root(gram + np.diag(1 / variance))
        posterior_mean, posterior_variance = root.T @ (root @ moment), np.einsum("ij,ij->j", root, root)
        # What the data says of each term, allowing for all the others but not for its own prior.
        determined = np.maximum(1 - posterior_variance / variance, 1e-12)
        estimate, noise = posterior_mean / determined, posterior_variance / determined
        marginal = EFFECT_VARIANCES + noise[:, None]
        log_likelihood = -0.5 * (np.log(marginal) + estimate[:, None] ** 2 / marginal)
        log_likelihood[:, 0] += np.log(families.tries)
        likelihood = np.exp(log_likelihood - log_likelihood.max(axis=1, keepdims=True))
        # Passing a candidate over rules out only the effects that the data could have seen.
        typical_noise = np.exp(member @ np.log(noise) / np.maximum(member.sum(axis=1), 1))
        unseen = 1 / np.sqrt(1 + 0.5 * EFFECT_VARIANCES / typical_noise[:, None])
        for _ in range(_EM_STEPS):
            posterior = _normalised(likelihood * mixture[family] + 1e-300)
            passed_over = families.passed_over[:, None] * _normalised(mixture * unseen)
            mixture = _normalised(prior_counts + member @ posterior + passed_over)
        shrinkage = (posterior * EFFECT_VARIANCES / marginal).sum(axis=1)
        matching = np.clip(noise * shrinkage / (1 - shrinkage + 1e-12), 1e-8, FLAT_VARIANCE)
        variance = np.where(flat, variance, np.sqrt(variance * matching))
    return variance, np.where(flat, 1, variance / (variance + noise))


def _inverse_root(precision: Array) -> Array:
    """The `root` for which `root.T @ root` is the inverse, at a quarter of the inverse's cost."""
    from scipy.linalg.lapack import dtrtri

    return dtrtri(np.linalg.cholesky(precision), lower=1)[0]


def _normalised(weights: Array) -> Array:
    return weights / weights.sum(axis=1, keepdims=True)
