"""What held-out rows showed in each band of predicted uplift. It gives a plan's promise without the log."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from truelift.arrays import Array
from truelift.encoding.rows import FOLDS, Rows
from truelift.hashing import uniform
from truelift.means import Means
from truelift.models.evidence import GROUPS, Evidence

_LEVELS = np.array([0.25, 0.45, 0.6, 0.7, 0.8, 0.88, 0.94, 0.98])  # Finer at the top, where plans choose.
_BAND_ROWS = 25  # Of the smaller arm, in the narrowest band.


@dataclass(frozen=True)
class TrackRecord:
    """For each offer: the `cuts` between its bands, by the final model's uplift, and their `evidence`.

    A band's rows are picked by their rank in their own fold. Its `predicted` means are the final model's, and
    its `residuals` take those to what was held out.
    """

    cuts: list[Array]
    evidence: list[Evidence]

    @classmethod
    def of(cls, rows: Rows, held_out: Means, final: Means, weights: Array) -> TrackRecord:
        """`final` is for the first of the rows. `weights` is shaped (rows, offers)."""
        cuts, found = [], []
        for offer, weight in enumerate(weights.T):
            some, means = replace(rows, weight=rows.weight * weight)[weight > 0], held_out[weight > 0]
            smaller = min(np.count_nonzero(some.arm == arm) for arm in (0, 1 + offer))
            levels = _LEVELS[np.minimum(_LEVELS, 1 - _LEVELS) * smaller >= _BAND_ROWS]
            band, uplift = np.zeros(len(some), int), _untied(means.uplift[:, offer], some.key)
            for members in (np.flatnonzero(some.fold == fold) for fold in range(FOLDS)):
                band[members] = levels.searchsorted(
                    (uplift[members].argsort().argsort() + 0.5) / max(len(members), 1)
                )
            evidence = Evidence.by_groups(len(levels) + 1, some, means, [band])
            hoped = final.uplift[:, offer]
            cuts.append(np.quantile(hoped, levels))
            new = levels.searchsorted((hoped.argsort().argsort() + 0.5) / len(hoped))
            predicted = np.array(
                [[final.values[new == b].sum(axis=0) / max(np.sum(new == b), 1) for b in range(GROUPS)]],
                np.float32,
            )
            residuals = (evidence.predicted + evidence.residuals - predicted) * (evidence.shares > 0)[
                ..., None, None
            ]
            found.append(replace(evidence, predicted=predicted, residuals=residuals))
        return cls(cuts, found)

    def bands(self, offer: int, uplift: Array, key: Array) -> Array:
        """Rows that tie with several cuts are spread over the bands between them."""
        low, high = (self.cuts[offer].searchsorted(uplift + side * 1e-7 * abs(uplift)) for side in (-1, 1))
        return low + (uniform(key, 0, "band") * (high - low + 1)).astype(int)


def _untied(uplift: Array, key: Array) -> Array:
    return uplift + (1e-9 * abs(uplift) + 1e-30) * uniform(key, 0, "band")
