"""Which terms to try next: every candidate is scored on one head's residuals."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from truelift.arrays import Array
from truelift.models.engine.shapes import BINS, Kind
from truelift.models.engine.terms import CHUNK, Dictionary, Term

ELSEWHERE, HERE = 1, 2  # A column's standing: it matters to another head, or to this one. Else 0.
_FOLLOWERS = 3  # The heads that may use the pilot.
_LEAST_SCORE, _LEAST_STEP_SCORE, _HEAD_START = 2.0, 8.0, 2.0


@dataclass
class Proposals:
    """`pull` and `bend` are the loss's slopes in this head, on its `rows`.

    `standing` holds each column's standing, `trust` each present term's, strongest first. `tried` counts
    the candidates by kind and standing, which tells how surprising the best of them is.
    """

    dictionary: Dictionary
    head: int
    rows: Array
    pull: Array
    bend: Array
    standing: Array
    trust: Mapping[Term, float]
    tried: Counter[tuple[Kind, int]] = field(default_factory=Counter)

    def _best(self, scored: list[tuple[float, Term]], most: int) -> list[Term]:
        fresh = sorted(
            (pair for pair in scored if pair[0] > _LEAST_SCORE and pair[1] not in self.trust), reverse=True
        )
        return [term for _, term in fresh[:most]]

    def singles(self, most: int, elsewhere: Array, *, curves: bool) -> list[Term]:
        """Shapes of one column, from a histogram of the residuals over its bins."""
        dictionary, scored = self.dictionary, []
        slopes = self.pull.astype(float), self.bend.astype(float)
        for column, axis in enumerate(dictionary.axes):
            if axis.pilot and self.head >= _FOLLOWERS:
                continue
            own = dictionary.bins[column]
            bins = (own if len(own) == len(self.rows) else own.take(self.rows)).astype(np.intp)
            pull, bend = (np.bincount(bins, slope, BINS) for slope in slopes)
            beside, standing = [], int(self.standing[column])
            for shape in dictionary.of_column[column]:
                _, kind, table = dictionary.shapes[shape]
                term, plain = Term(self.head, (shape,)), kind in (Kind.LINE, Kind.FLAG)
                # The first head's own pilot, taken in proportion, would only undo its shrinkage.
                own_line = plain and axis.pilot and not self.head
                if own_line or self.trust.get(term, 0) > 0.5:
                    beside.append(table)
                if (curves or plain) and not own_line:
                    self.tried[kind, int(elsewhere[column]) if plain else standing] += kind != Kind.STEP
                    scored.append(
                        (
                            float(table @ pull) ** 2 / float(table**2 @ bend + 1)
                            + _HEAD_START * bool(standing),
                            term,
                        )
                    )
            if curves and axis.scores is not None and np.count_nonzero(axis.known) > 4:
                self.tried[Kind.STEP, standing] += 1
                score, table = axis.best_step(pull, bend, beside)
                if score > _LEAST_STEP_SCORE:
                    scored.append((score, Term(self.head, (dictionary.add_shape(column, Kind.STEP, table),))))
        return self._best(scored, most)

    def products(self, most: int, width: int) -> list[Term]:
        """Among the likeliest `width` shapes, each pair; and each of them times a trusted pair."""
        shapes, axes = self.dictionary.shapes, self.dictionary.axes
        trusted = sorted((t for t, own in self.trust.items() if own > 0.5), key=lambda t: t.head != self.head)
        plain = [s for s, shape in enumerate(shapes) if shape.kind in (Kind.LINE, Kind.FLAG)]
        plain.sort(key=lambda s: not self.standing[shapes[s].column])
        likeliest = dict.fromkeys([*(s for term in trusted for s in term.shapes), *plain])
        factors = [s for s in likeliest if shapes[s].kind != Kind.WAVE and not axes[shapes[s].column].pilot][
            :width
        ]
        pairs = [t.shapes for t in trusted if t.head == self.head and len(t.shapes) == 2][: width // 3]
        parents = [*((s,) for s in factors), *pairs]
        if len(factors) < 2:
            return []
        pull, bend = np.zeros((2, len(parents), len(factors)))
        for start in range(0, len(self.rows), CHUNK):
            part = slice(start, start + CHUNK)
            rows = self.rows[part]
            values = self.dictionary.values(
                parents, part if len(self.rows) == len(self.dictionary.bins[0]) else rows, len(rows)
            )
            pull += values @ (values[: len(factors)] * self.pull[part]).T
            values *= values
            bend += values @ (values[: len(factors)] * self.bend[part]).T

        ends = np.array([(shapes[parent[0]].column, shapes[parent[-1]].column) for parent in parents])
        columns = ends[: len(factors), 0]
        fresh = (ends[:, :, None] != columns).all(axis=1) & np.tri(len(parents), len(factors), -1, bool)
        standing = np.minimum(self.standing[ends].min(axis=1)[:, None], self.standing[columns])
        for kind, own in ((Kind.PAIR, slice(len(factors))), (Kind.TRIPLE, slice(len(factors), None))):
            self.tried.update(
                {(kind, s): n for s, n in enumerate(np.bincount(standing[own][fresh[own]]).tolist())}
            )
        scores = fresh * (pull**2 / (bend + 1) + _HEAD_START * (standing - HERE))
        found = {
            Term(self.head, tuple(sorted((*parents[p], factors[f])))): scores[p, f]
            for p, f in np.argwhere(scores > _LEAST_SCORE)
        }
        return self._best([(score, term) for term, score in found.items()], most)
