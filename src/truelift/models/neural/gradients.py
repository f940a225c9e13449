"""The gradients of two of the `losses`, compiled for the trainer that works without torch.

Outputs begin with the propensity's logits, and a row's cell is `4 * arm + 2 * engaged + bought`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from truelift.arrays import Array, compiled
from truelift.models.neural.variational import Gradient

_LEAST_LOGIT = np.float32(-20)  # Of a class under the likeliest. Smaller chances would become slow denormals.
# The strata in each of CF-MTL's six terms.
_TERMS = np.array(
    [[1, 0, 0, 0, 0], [0, 1, 0, 0, 0], [0, 0, 1, 0, 0], [0, 0, 0, 1, 1], [0, 1, 0, 0, 1], [1, 0, 1, 1, 0]],
    np.float32,
)


def by_arm(offers: int) -> Gradient:
    """Of the propensity's log loss and GCI's: two classes for the control, then four for each offer."""
    edges = np.cumsum([0, 1 + offers, 2, *[4] * offers])
    return lambda logits, cells: _by_arm(_softmaxes(logits, edges), edges, cells)


def entire_space(offers: int, weights: Sequence[float], propensity_weight: float) -> Gradient:
    """Of CF-MTL's `L_p + L_s`, with the log loss for the propensity and no floor under it."""
    edges = np.cumsum([0, 1 + offers, *[5] * offers])
    each = np.array(weights, np.float32) / np.array([1, 1, 1, 1, offers, offers], np.float32)
    return lambda logits, cells: _entire_space(
        _softmaxes(logits, edges), offers, each, propensity_weight, cells
    )


def _softmaxes(logits: Array, edges: Array) -> Array:
    """Shaped (outputs, rows), with a softmax between each two `edges`."""
    chances = logits.T.copy()
    for part in np.split(chances, edges[1:-1]):
        np.exp(np.maximum(part - part.max(axis=0), _LEAST_LOGIT), out=part)
        part /= part.sum(axis=0)
    return chances


@compiled
def _by_arm(chances: Array, edges: Array, cells: Array) -> Array:
    gradient = np.zeros(chances.shape[::-1], np.float32)
    for row, cell in enumerate(cells):
        arm, outcome = divmod(cell, 4)
        for softmax, answer in ((0, arm), (1 + arm, outcome)):
            for k in range(edges[softmax], edges[softmax + 1]):
                gradient[row, k] = chances[k, row]
            gradient[row, edges[softmax] + answer] -= 1
    return gradient


@compiled
def _entire_space(
    chances: Array, offers: int, weights: Array, propensity_weight: float, cells: Array
) -> Array:
    """A term's `slope` is its loss's derivative in the log of its chance, which is a sum of log softmaxes."""
    gradient = np.zeros(chances.shape[::-1], np.float32)
    for row, cell in enumerate(cells):
        gradient[row, cell // 4] -= propensity_weight
        total = -propensity_weight
        for offer in range(1, 1 + offers):
            first = 1 + offers + 5 * (offer - 1)
            for term in range(6):
                arm, its_cell = (offer, 4 * offer + term) if term < 4 else (0, 5 - term)
                share = np.float32(0)
                for stratum in range(5):
                    share += _TERMS[term, stratum] * chances[first + stratum, row]
                chance = share * chances[arm, row]
                slope = -weights[term] if cell == its_cell else weights[term] * chance / (1 + 1e-6 - chance)
                gradient[row, arm] += slope
                total += slope
                for stratum in range(5):
                    f = chances[first + stratum, row]
                    gradient[row, first + stratum] += slope * f * (_TERMS[term, stratum] / share - 1)
        for arm in range(1 + offers):
            gradient[row, arm] -= total * chances[arm, row]
    return gradient
