"""The incentive paper's theorems on CF-DR's estimate of the always buyers, and on a policy's reward.

Every argument holds one value for each row. `y0` is the purchase without the offer, and `y01` is
ignoring the offer and buying with it. Both are potential outcomes, so only a simulation knows them.
`mu0`, `mu01` and `e_hat` are the estimates of those two and of the true propensity `e`.
"""

from __future__ import annotations

import numpy as np

from truelift.arrays import Array


def bias(y0: Array, y01: Array, e: Array, mu0: Array, mu01: Array, e_hat: Array) -> Array:
    """Theorem 3.1. By Corollary 3.2 it is zero if the outcomes or the propensities are right."""
    return abs((e - e_hat) * swing(y0, y01, mu0, mu01, e_hat))


def variance(y0: Array, y01: Array, e: Array, mu0: Array, mu01: Array, e_hat: Array) -> Array:
    """Theorem 3.3. With `mu0` and `mu01` at zero it is the variance of CF-IPS."""
    return e * (1 - e) * swing(y0, y01, mu0, mu01, e_hat) ** 2


def swing(y0: Array, y01: Array, mu0: Array, mu01: Array, e_hat: Array) -> Array:
    """How far a row's score moves with its treatment."""
    return (y0 - mu0) / (1 - e_hat) + (y01 - mu01) / e_hat


def worst_swing(mu0: Array, mu01: Array, e_unsent: Array, e_sent: Array) -> Array:
    """The largest swing that any potential outcomes could give: all that a real log can tell."""
    return np.maximum(mu0 / e_unsent + mu01 / e_sent, (1 - mu0) / e_unsent + (1 - mu01) / e_sent)


def hoeffding(squared_ranges: float, n: int, eta: float) -> float:
    return float(np.sqrt(np.log(2 / eta) * squared_ranges / (2 * n**2)))


def tail_bound(y0: Array, y01: Array, mu0: Array, mu01: Array, e_hat: Array, eta: float = 0.05) -> float:
    """Theorem 3.4: the mean score is within this of its expectation, with probability `1 - eta`."""
    return hoeffding((swing(y0, y01, mu0, mu01, e_hat) ** 2).sum(), len(y0), eta)


def reward_lower_bound(
    rewards: Array, policies: Array, cost: Array | float, eta: float = 0.05
) -> tuple[int, float]:
    """Theorem 4.1: the best of some policies, shaped (policies, rows), and a floor on its true reward.

    It presumes that the `rewards` are independent, unbiased and within `[-cost, 1]`, and that the
    policies were fixed beforehand. A fitted model's outputs are biased and doubly robust scores
    leave that range, so `evaluate` gives another bound.
    """
    estimated = policies @ rewards / len(rewards)
    widest = ((policies * (1 + cost)) ** 2).sum(axis=1).max()
    slack = hoeffding(widest, len(rewards), eta / len(policies))
    return int(estimated.argmax()), float(estimated.max() - slack)
