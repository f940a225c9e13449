"""Empirical Bayes shrinkage for the terms of a regression.

Terms come in families. In each, effects are drawn from a mixture of normals, from nothing at all
to large, whose weights are estimated. A family of mostly useless terms then shrinks hard, and one of
many small real effects shrinks gently, with no setting to tune and no rows held out.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from truelift.arrays import Array, compiled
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
    inclusion, flat = families.inclusion[:, None], families.family == FLAT
    mixture = inclusion * SLAB_WEIGHTS + (1 - inclusion) * (EFFECT_VARIANCES == 0)
    prior_counts, variance = PRIOR_TERMS * mixture, np.where(flat, FLAT_VARIANCE, variance)
    grouping = families.family, families.tries, families.passed_over
    for _ in range(_ROUNDS):
        root = _inverse_root(gram + np.diag(1 / variance))
        posterior_mean, posterior_variance = root.T @ (root @ moment), np.einsum("ij,ij->j", root, root)
        # What the data says of each term, allowing for all the others but not for its own prior.
        determined = np.maximum(1 - posterior_variance / variance, 1e-12)
        estimate, noise = posterior_mean / determined, posterior_variance / determined
        shrinkage = _fit_mixtures(mixture, prior_counts, EFFECT_VARIANCES, estimate, noise, *grouping)
        matching = (noise * shrinkage / (1 - shrinkage + 1e-12)).clip(1e-8, FLAT_VARIANCE)
        variance = np.where(flat, variance, np.sqrt(variance * matching))
    return variance, np.where(flat, 1, variance / (variance + noise))


@compiled
def _fit_mixtures(
    mixture: Array,
    prior_counts: Array,
    variances: Array,
    estimate: Array,
    noise: Array,
    family: Array,
    tries: Array,
    passed_over: Array,
) -> Array:
    """Moves each family's `mixture` of `variances` by steps of EM, and gives each term's shrinkage factor."""
    terms, (families, sizes) = len(family), mixture.shape
    likelihood, shrinkage = np.empty((terms, sizes)), np.zeros(terms)
    log_noise, members = np.zeros(families), np.zeros(families)
    for term in range(terms):
        # Taken off each exponent, so that they cannot all underflow.
        widest = estimate[term] ** 2 / (variances[-1] + noise[term])
        for size in range(sizes):
            marginal = variances[size] + noise[term]
            likelihood[term, size] = math.exp((widest - estimate[term] ** 2 / marginal) / 2) / marginal**0.5
        likelihood[term, 0] *= tries[term]
        if family[term] != FLAT:
            log_noise[family[term]] += math.log(noise[term])
            members[family[term]] += 1

    share = np.empty(sizes)
    for _ in range(_EM_STEPS):
        counts = prior_counts.copy()
        for term in range(terms):
            if family[term] != FLAT:
                for size in range(sizes):
                    share[size] = likelihood[term, size] * mixture[family[term], size] + 1e-300
                total, shrinkage[term] = share.sum(), 0
                for size in range(sizes):
                    counts[family[term], size] += share[size] / total
                    shrinkage[term] += share[size] / total * variances[size] / (variances[size] + noise[term])
        for own in range(families):
            # Passing a candidate over rules out only the effects that the data could have seen.
            typical_noise = math.exp(log_noise[own] / max(members[own], 1))
            for size in range(sizes):
                share[size] = mixture[own, size] / math.sqrt(1 + 0.5 * variances[size] / typical_noise)
            scale, total = passed_over[own] / share.sum(), counts[own].sum() + passed_over[own]
            for size in range(sizes):
                mixture[own, size] = (counts[own, size] + scale * share[size]) / total
    return shrinkage


def _inverse_root(precision: Array) -> Array:
    """The `root` for which `root.T @ root` is the inverse, at a quarter of the inverse's cost."""
    from scipy.linalg.lapack import dtrtri

    return dtrtri(np.linalg.cholesky(precision), lower=1)[0]
