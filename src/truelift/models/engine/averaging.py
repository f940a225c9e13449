"""Model averaging: stacking by held-out likelihood, and Bayesian averaging over a few regressors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
from scipy.special import softmax

from truelift.arrays import Array
from truelift.models.engine.priors import Slab


def stacking_weights(chances: Array, happened: Array, weight: Array, prior: Sequence[float]) -> Array:
    """The mixture of held-out `chances`, shaped (models, rows), that is likeliest under a Dirichlet prior."""
    from scipy.optimize import minimize

    likelihoods, counts = np.where(happened, chances, 1 - chances).clip(min=1e-6), np.array(prior)

    def loss(logits: Array) -> tuple[float, Array]:
        shares = softmax(logits)
        mixture = shares @ likelihoods
        gradient = -shares * (likelihoods @ (weight / mixture)) - counts
        return -weight @ np.log(mixture) - counts @ np.log(shares), gradient - shares * gradient.sum()

    bounds = [(-10, 10)] * len(counts)
    return softmax(minimize(loss, np.zeros(len(counts)), jac=True, bounds=bounds, tol=1e-12).x)


def least_squares_weights(members: Array, target: Array, precision: Array, prior: Sequence[float]) -> Array:
    """The same for a weighted mean of held-out predictions, under normal errors of that `precision`."""
    from scipy.optimize import minimize

    errors, counts = members - target, np.array(prior)
    centred = errors - errors.mean(axis=0)
    gram, slope = (centred * precision) @ centred.T, (centred * precision) @ errors.mean(axis=0)

    def loss(logits: Array) -> tuple[float, Array]:
        shares = softmax(logits)
        gradient = shares * (gram @ shares + slope) - counts
        return shares @ (gram @ shares / 2 + slope) - counts @ np.log(
            shares
        ), gradient - shares * gradient.sum()

    bounds = [(-10, 10)] * len(counts)
    return softmax(minimize(loss, np.zeros(len(counts)), jac=True, bounds=bounds, tol=1e-12).x)


def spike_and_slab(regressors: Array, target: Array, precision: Array, slabs: Iterable[Slab]) -> Array:
    """The posterior mean of coefficients that are each either zero or drawn from its slab."""
    inclusion, centre, spread = np.array([*slabs]).T
    gram, moment = (regressors * precision) @ regressors.T, regressors @ (precision * target)
    means, log_posteriors = [], []
    for included in map(np.array, product((False, True), repeat=len(regressors))):
        start, scale = centre * included, spread * included
        score, information = moment - gram @ start, np.eye(len(scale)) + scale[:, None] * gram * scale
        step = scale * np.linalg.solve(information, scale * score)
        evidence = (start @ (moment + score) + step @ score - np.linalg.slogdet(information)[1]) / 2
        means.append(start + step)
        log_posteriors.append(evidence + np.log(np.where(included, inclusion, 1 - inclusion)).sum())
    return softmax(log_posteriors) @ np.array(means)
