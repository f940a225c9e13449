"""Where the vectors of users and items start: at effects and factors that the log has already shown.

From a random start, a network shrinks most tastes away before it has found them.
"""

from __future__ import annotations

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Encoder
from truelift.encoding.rows import Rows
from truelift.models.engine.factors import Factors, learn_factors
from truelift.models.engine.priors import ID_RANK
from truelift.models.engine.problem import Head, Problem


def starting_vectors(encoder: Encoder, rows: Rows, size: int, rng: np.random.Generator) -> list[Array]:
    """For each id column: its effect on each question, then the strongest factors, then zeros."""
    sent, counts = rows.arm > 0, [column.id_count for column in encoder.indexed]
    questions = [
        (~rows.engaged, rows.bought),
        (sent, rows.engaged),
        (rows.engaged, rows.bought),
        (np.ones_like(sent), sent),
    ]
    fits = [_factorised(rows, among, answer, counts, rng) for among, answer in questions]
    vectors = [np.column_stack(effects) for effects in zip(*(fit.effects for fit in fits), strict=True)]
    if found := [fit for fit in fits if fit.users.size]:
        sides = np.hstack([fit.users for fit in found]), np.hstack([fit.items for fit in found])
        spreads = [_spread(side, ids) for side, ids in zip(sides, rows.x.ids.T[-2:], strict=True)]
        strength = np.sqrt(spreads[0] * spreads[1])
        for place, side, spread in zip((-2, -1), sides, spreads, strict=True):
            balanced = side * strength / spread
            vectors[place] = np.hstack([vectors[place], balanced[:, np.argsort(-strength)]])
    return [np.pad(vector, ((0, 0), (0, size)))[:, :size] for vector in vectors]


def _factorised(
    rows: Rows, among: Array, answer: Array, counts: list[int], rng: np.random.Generator
) -> Factors:
    problem = Problem.of([Head("chance", among, rank=ID_RANK)], answer, rows.weight)[np.flatnonzero(among)]
    link = np.full(len(problem), problem.start, np.float32)
    return learn_factors(problem, rows.x.ids[among], counts, True, link, rng)[0]


def _spread(factors: Array, ids: Array) -> Array:
    shares = np.bincount(ids, minlength=len(factors)) / len(ids)
    return np.sqrt(shares @ factors**2 + 1e-12).astype(np.float32)
