"""One network for CF-MTL, GCI and NCF. Its forward pass runs on NumPy arrays and torch tensors alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Encoder
from truelift.models.dense import Dense


@dataclass(frozen=True)
class Architecture:
    """The user's ids and features add up to a vector `u`, and the item's to `i`. They are joined by:

    - `product`: `[u + i, u * i]`, or `u` alone where nothing describes an item
    - `concat`: `[u, i]`, as in NCF
    - `towers`: `[relu(u), relu(i)]`, as in GCI
    - `dot`: `u * i`, summed with no further weights: matrix factorisation

    Each entry of `outputs` is a head, with `hidden` layers of its own and that many outputs.
    """

    join: str
    embedding: int
    hidden: list[int]
    outputs: list[int]
    dense_is_item: list[bool]
    id_is_item: list[bool]
    id_counts: list[int]

    @classmethod
    def of(
        cls,
        join: str,
        embedding: int,
        hidden: Sequence[int],
        outputs: list[int],
        dense: Dense,
        encoder: Encoder,
    ) -> Architecture:
        is_item, counts = [c.side == "item" for c in encoder.indexed], [c.id_count for c in encoder.indexed]
        return cls(join, embedding, list(hidden), outputs, dense.is_item, is_item, counts)

    @property
    def two_sided(self) -> bool:
        return any(self.dense_is_item) or any(self.id_is_item)

    def initial(self, rng: np.random.Generator, start: Sequence[Array] = ()) -> dict[str, Array]:
        """Random weights. The ids' vectors are centred on any `start`."""
        size, weights = self.embedding, {}
        for place, count in enumerate(self.id_counts):
            weights[f"ids{place}"] = rng.normal(start[place] if start else 0, 0.05, (count, size))
        if dense := len(self.dense_is_item):
            weights["dense"] = rng.normal(0, 0.7 / np.sqrt(dense), (dense, size))
        joined = size * (1 + self.two_sided)
        for head, outputs in enumerate(self.outputs if self.join != "dot" else ()):
            for layer, (fan_in, fan_out) in enumerate(pairwise([joined, *self.hidden, outputs])):
                weights[f"weight{head}.{layer}"] = rng.normal(0, 1 / np.sqrt(fan_in), (fan_in, fan_out))
                weights[f"bias{head}.{layer}"] = np.zeros((1, fan_out))
        return {name: values.astype(np.float32) for name, values in weights.items()}

    def forward(
        self,
        w: dict[str, Any],
        dense: Any,
        ids: Any,
        xp: Any,
        lookup: Callable[[Any, Any], Any],
        relu: Callable[[Any], Any],
    ) -> Any:
        """`dense` and `ids` have the user's columns first. Any leading axis is a stack of networks."""
        sides: list[list[Any]] = [[], []]
        for place, item in enumerate(self.id_is_item):
            sides[item].append(lookup(w[f"ids{place}"], ids[..., place]))
        users = self.dense_is_item.count(False)
        for side, part in zip(sides, (slice(0, users), slice(users, None)), strict=True):
            if self.dense_is_item[part]:
                side.append(dense[..., part] @ w["dense"][..., part, :])
        u, *rest = (sum(side[1:], side[0]) for side in sides if side)
        if self.join == "dot":
            return (u * rest[0]).sum(-1)[..., None]
        parts = [u + rest[0], u * rest[0]] if rest and self.join == "product" else [u, *rest]
        joined = xp.concatenate(parts, -1) if rest else u
        joined = relu(joined + 0) if self.join == "towers" else joined
        heads = []
        for head in range(len(self.outputs)):
            h = joined
            for layer in range(len(self.hidden) + 1):
                h = (relu(h) if layer else h) @ w[f"weight{head}.{layer}"]
                h += w[f"bias{head}.{layer}"]
            heads.append(h)
        return xp.concatenate(heads, -1) if len(heads) > 1 else heads[0]


@dataclass(frozen=True)
class Network:
    """Trained weights. Id 0 stands for any user or item that the log did not hold."""

    architecture: Architecture
    weights: dict[str, Array]

    @cached_property
    def _double(self) -> dict[str, Array]:
        return {name: values.astype(float) for name, values in self.weights.items()}

    def from_output(self, first: int) -> Network:
        """The same network of one head, without the outputs before this one."""
        shape, last = self.architecture, f"0.{len(self.architecture.hidden)}"
        kept = {name: self.weights[name][:, first:] for name in (f"weight{last}", f"bias{last}")}
        return Network(replace(shape, outputs=[shape.outputs[0] - first]), self.weights | kept)

    def __call__(self, dense: Array, ids: Array) -> Array:
        return self.architecture.forward(
            self._double,
            dense.astype(float),
            ids,
            np,
            lambda table, at: table.take(at, axis=0),
            lambda z: np.maximum(z, 0),
        )
