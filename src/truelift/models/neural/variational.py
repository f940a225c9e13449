"""Trains a network on many rows of users and items, in NumPy.

Each id's vector has a normal posterior, whose precision is the prior's plus its rows' squared gradients
(Khan et al., 2018). The layers learn from draws of it, so they trust an id no further than its rows
warrant, and no rows are spent on stopping early. What is kept is the average over the last steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from truelift.arrays import Array, compiled
from truelift.encoding.features import Encoder
from truelift.encoding.rows import Rows
from truelift.models.dense import Dense
from truelift.models.neural.network import Architecture, Network
from truelift.models.neural.settings import FeatureNetwork
from truelift.models.neural.start import starting_vectors

Gradient: TypeAlias = Callable[[Array, Array], Array]
"""From some rows' outputs and their cells, the gradient of each row's loss."""

LEAST_ROWS = 20_000  # Fewer are left to simpler fits, which are quicker there.

# These were chosen on the held-out loss of MovieLens-1M's training rows.
BATCHES, LARGEST_BATCH = 200, 1024  # In an epoch, so that a small log still gets enough steps.
AVERAGED = 0.25  # The share of the steps.
ID_RATE = 1.8  # Newton steps for each id in an epoch. It never falls, as the average removes the noise.
ID_PRECISION, LAYER_PRECISION = 20.0, 25.0  # Of the normal priors.
TEMPERATURE = 0.55  # Scales the draws. At 1, real tastes are pruned too.
FIRST_INFORMATION, FORGETTING = 0.025, 0.5  # A row's squared gradient at first, and its decay in an epoch.
COLD = 0.003  # The share of ids hidden in training, so that id 0 learns to stand for a stranger.

_NOISE, _NOISE_STRIDE = 4096, 37  # Draws come from a table, as new ones would cost more than all the rest.
_SNAPSHOTS = 40


@dataclass(frozen=True)
class Trainer:
    """The `learning_rate` is that of the layers at first, and falls to zero."""

    embedding: int
    hidden: Sequence[int]
    outputs: int
    gradient: Gradient
    epochs: int
    batch_size: int | None = None
    learning_rate: float = 0.01

    def __call__(self, encoder: Encoder, rows: Rows, rng: np.random.Generator) -> FeatureNetwork:
        """The rows come in one order in every epoch, so an id has mostly forgotten a row when it returns."""
        dense, rows = Dense.of(encoder), rows[rng.permutation(len(rows))]
        shape = Architecture.of("product", self.embedding, self.hidden, [self.outputs], dense, encoder)
        start = starting_vectors(encoder, rows, self.embedding, rng)
        weights, names = shape.initial(rng, start), [f"ids{place}" for place in range(len(start))]
        firsts = np.cumsum([0, *shape.id_counts[:-1]])
        ids = np.ascontiguousarray(rows.x.ids * (rng.random(rows.x.ids.shape) > COLD) + firsts, np.int32)
        posterior = _Posterior.of(np.concatenate([weights.pop(name) for name in names]), ids, shape, rng)
        layers = _Layers(weights, shape)
        cell, weight = rows.cell, rows.weight.astype(np.float32)

        size = self.batch_size or min(len(rows) // BATCHES + 1, LARGEST_BATCH)
        batches = math.ceil(len(rows) / size)
        steps = self.epochs * batches
        snapshots = set(np.linspace((1 - AVERAGED) * steps, steps - 1, _SNAPSHOTS).astype(int))
        means, shared = np.zeros_like(posterior.means), np.zeros_like(layers.flat)
        for step in range(steps):
            batch = slice(step % batches * size, step % batches * size + size)
            features, own_ids = layers.by_side(dense(rows.x.bins[batch])), ids[batch]
            vectors, own_weight = features @ layers.weights["dense"], weight[batch]
            *inputs, outputs = layers.forward(posterior.joined(vectors, own_ids, step))
            by_output = self.gradient(outputs, cell[batch]) * own_weight[:, None]
            by_vector = posterior.update(vectors, own_ids, layers.backward(inputs, by_output), own_weight)
            layers.gradients["dense"][:] = (features.swapaxes(1, 2) @ by_vector).sum(axis=0)
            layers.descend(self.learning_rate * (1 - step / steps), LAYER_PRECISION / batches, step + 1)
            if step in snapshots:
                means += posterior.means / len(snapshots)
                shared += layers.flat / len(snapshots)

        tables = zip(names, np.split(means, firsts[1:]), np.split(posterior.rows, firsts[1:]), strict=True)
        known = {name: np.where(count[:, None] > 0, table, table[0]) for name, table, count in tables}
        return FeatureNetwork(dense, Network(shape, known | layers.named(shared)))


class _Layers:
    """The weights that all rows share, as views of one array, so that Adam's step is a few operations."""

    def __init__(self, weights: dict[str, Array], shape: Architecture) -> None:
        self.start, self.depth = (
            {"dense": np.zeros((0, shape.embedding), np.float32)} | weights,
            len(shape.hidden),
        )
        self.flat = np.concatenate([part.ravel() for part in self.start.values()])
        self.gradient, self.mean, self.square = np.zeros((3, len(self.flat)), np.float32)
        self.weights, self.gradients = self.named(self.flat), self.named(self.gradient)
        self.sides = np.array([[[False]], [[True]]]) == np.array(shape.dense_is_item, bool)

    def named(self, flat: Array) -> dict[str, Array]:
        parts = np.split(flat, np.cumsum([part.size for part in self.start.values()]))
        return {
            name: part.reshape(like.shape)
            for (name, like), part in zip(self.start.items(), parts, strict=False)
        }

    def by_side(self, dense: Array) -> Array:
        """The user's features and then the item's, each with zeros in place of the other's."""
        return dense * self.sides

    def forward(self, joined: Array) -> list[Array]:
        """The input of each layer, and then the logits."""
        activations = [joined]
        for layer in range(self.depth + 1):
            output = activations[-1] @ self.weights[f"weight0.{layer}"]
            output += self.weights[f"bias0.{layer}"]
            activations.append(np.maximum(output, 0, out=output) if layer < self.depth else output)
        return activations

    def backward(self, inputs: list[Array], gradient: Array) -> Array:
        """From the gradient of the logits, sets the layers' own and returns that of the first input."""
        ones = np.ones((1, len(gradient)), np.float32)
        for layer in reversed(range(len(inputs))):
            np.matmul(inputs[layer].T, gradient, out=self.gradients[f"weight0.{layer}"])
            np.matmul(ones, gradient, out=self.gradients[f"bias0.{layer}"])
            gradient = gradient @ self.weights[f"weight0.{layer}"].T
            if layer:
                gradient *= inputs[layer] > 0
        return gradient

    def descend(self, rate: float, decay: float, step: int) -> None:
        self.gradient += decay * self.flat
        self.mean += 0.1 * (self.gradient - self.mean)
        self.square += 0.01 * (self.gradient**2 - self.square)
        unbiased = math.sqrt(1 - 0.99**step) / (1 - 0.9**step)
        self.flat -= rate * unbiased * self.mean / (np.sqrt(self.square) + 1e-6)


@dataclass(frozen=True)
class _Posterior:
    """One row of `means` and `information` for each id of every column. `sides` is 1 for an item's column."""

    means: Array
    information: Array
    rows: Array
    sides: Array
    noise: Array

    @classmethod
    def of(cls, means: Array, ids: Array, shape: Architecture, rng: np.random.Generator) -> _Posterior:
        rows = np.bincount(ids.ravel(), minlength=len(means)).astype(np.float32)
        information = np.tile(FIRST_INFORMATION * rows[:, None], means.shape[1])
        noise = TEMPERATURE * rng.standard_normal(_NOISE + means.shape[1], np.float32)
        return cls(means, information, rows, np.array(shape.id_is_item, np.intp), noise)

    def joined(self, vectors: Array, ids: Array, step: int) -> Array:
        """Adds a draw for each id to its side's `vectors`, and returns `[u + i, u * i]`."""
        return _draw(
            vectors, ids, self.sides, self.means, self.information, np.float32(ID_PRECISION), self.noise, step
        )

    def update(self, vectors: Array, ids: Array, gradient: Array, weight: Array) -> Array:
        """From the gradient of the joined vectors, moves each id and returns the gradient of `vectors`."""
        constants = np.array([ID_PRECISION, ID_RATE, FORGETTING], np.float32)
        return _update(
            vectors, ids, self.sides, self.means, self.information, self.rows, gradient, weight, constants
        )


@compiled
def _draw(
    vectors: Array,
    ids: Array,
    sides: Array,
    means: Array,
    information: Array,
    prior: np.float32,
    noise: Array,
    at: int,
) -> Array:
    size = means.shape[1]
    joined = np.empty((len(ids), 2 * size), np.float32)
    for row in range(len(ids)):
        for column, side in enumerate(sides):
            at = (at + _NOISE_STRIDE) % _NOISE
            vector, draw = vectors[side, row], noise[at:]
            mean, precision = means[ids[row, column]], information[ids[row, column]]
            for k in range(size):
                vector[k] += mean[k] + draw[k] / np.sqrt(precision[k] + prior)
        user, item, total, product = vectors[0, row], vectors[1, row], joined[row], joined[row, size:]
        for k in range(size):
            total[k], product[k] = user[k] + item[k], user[k] * item[k]
    return joined


@compiled
def _update(
    vectors: Array,
    ids: Array,
    sides: Array,
    means: Array,
    information: Array,
    rows: Array,
    by_joined: Array,
    weight: Array,
    constants: Array,
) -> Array:
    """Each row bears its share of its id's prior, and takes at most half of a Newton step."""
    size, (prior, rate, forgetting), half = means.shape[1], constants, np.float32(0.5)
    by_vector = np.empty_like(vectors)
    for row in range(len(ids)):
        by_sum, by_product = by_joined[row], by_joined[row, size:]
        for side in range(2):
            gradient, other = by_vector[side, row], vectors[1 - side, row]
            for k in range(size):
                gradient[k] = by_sum[k] + by_product[k] * other[k]
        for column, side in enumerate(sides):
            gradient, count = by_vector[side, row], rows[ids[row, column]]
            mean, precision = means[ids[row, column]], information[ids[row, column]]
            fade, step = min(forgetting / count, half), min(rate, half * count)
            decay, scale = prior / count, count / max(weight[row], np.float32(1e-9))
            for k in range(size):
                precision[k] += fade * (scale * gradient[k] * gradient[k] - precision[k])
                mean[k] -= step * (gradient[k] + decay * mean[k]) / (precision[k] + prior)
    return by_vector
