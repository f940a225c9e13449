"""How far the features of recent requests are from the log's."""

from __future__ import annotations

import numpy as np

from truelift.encoding.features import Encoder, Features
from truelift.models.evidence import GROUPS, grouping

_MEMORY, _LEAST_ROWS = 5_000, 200


class Drift:
    """Counts in each feature's groups, which fade over about `_MEMORY` rows."""

    def __init__(self, encoder: Encoder) -> None:
        self._names = [column.name for column in encoder.binned]
        self._cell, self._in_log = (
            np.zeros((len(self._names), 256), int),
            np.zeros((len(self._names), GROUPS)),
        )
        for place, column in enumerate(encoder.binned):
            group = grouping(column, GROUPS - 1)
            self._cell[place, : len(group)] = place * GROUPS + group
            self._in_log[place] = np.bincount(group, np.asarray(column.shares), GROUPS)
        self._counts = np.zeros(self._in_log.size)

    def add(self, x: Features) -> None:
        cells = self._cell[np.arange(len(self._names)), x.bins]
        self._counts = self._counts * np.exp(-len(x) / _MEMORY) + np.bincount(
            cells.ravel(), minlength=len(self._counts)
        )

    def stability(self) -> dict[str, float]:
        """Each feature's population stability index, once there are enough rows."""
        counts = self._counts.reshape(self._in_log.shape)
        if not len(counts) or counts[0].sum() < _LEAST_ROWS:
            return {}
        now, before = counts / counts[0].sum() + 1e-3, self._in_log + 1e-3
        return dict(
            zip(self._names, ((now - before) * np.log(now / before)).sum(axis=1).tolist(), strict=True)
        )
