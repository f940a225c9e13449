"""Many noisy shares, each drawn toward the pool as far as its noise warrants."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri, softmax

from truelift.arrays import Array
from truelift.evaluation.moments import Estimate

_SPREADS = np.linspace(0.005, 0.5, 100)  # Between true shares, all equally likely beforehand.


def pooled(shares: Array, variances: Array) -> list[Estimate]:
    """The posterior of each under a normal hierarchical model (Gelman and others, 2013, section 5.4).

    A share of which nothing is known has an infinite variance.
    """
    known, between = np.isfinite(variances), _SPREADS[:, None] ** 2
    precisions = 1 / (variances + between)
    total = precisions.sum(axis=1, keepdims=True)
    centre = (precisions * shares).sum(axis=1, keepdims=True) / total
    fit = np.log(precisions[:, known]).sum(axis=1) - (precisions * (shares - centre) ** 2).sum(axis=1)
    posterior, own = softmax((fit - np.log(total[:, 0])) / 2), between * precisions
    means = centre + own * (shares - centre)
    mean = posterior @ means
    variance = posterior @ ((1 - own) * between + (1 - own) ** 2 / total + (means - mean) ** 2)
    reaches = ndtri(0.975) * np.sqrt(variance)
    return [
        Estimate(m, m - reach, m + reach) for m, reach in zip(mean.tolist(), reaches.tolist(), strict=True)
    ]
