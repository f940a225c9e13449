"""What CF-MTL, GCI and NCF share: their settings, and the way from rows to trained networks."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Encoder, Features
from truelift.feedback import InputError
from truelift.models.dense import Dense
from truelift.models.neural.network import Architecture, Network
from truelift.models.params import Params
from truelift.threads import in_parallel

PAPER: dict[str, Any] = {
    "embedding": 64,
    "hidden": (),
    "momentum": 0.9,
    "weight_decay": 1e-5,
    "batch_size": 8192,
}


@dataclass(frozen=True)
class FeatureNetwork:
    """A network together with the way that it reads features."""

    dense: Dense
    network: Network

    def __call__(self, x: Features) -> Array:
        return self.network(self.dense(x.bins), x.ids)


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(Params):
    """The settings of a network.

    Attributes:
        embedding: The size of the user's vector and of the item's.
        hidden: The sizes of the hidden layers. With none, the network is one linear layer.
        learning_rate: Adam's.
        momentum: Adam's first beta.
        weight_decay: Adam's. By default it fades with the number of rows.
        batch_size: By default about a hundredth of the rows, from 64 to 4,096.
        epochs: The most passes over the rows.
        patience: Stop after this many checks without progress on held-out rows.
        device: `auto` takes a GPU where there is one; or `cpu`, `cuda`, `cuda:1`, `mps`.
    """

    embedding: int = 24
    hidden: Sequence[int] = (32, 32)
    learning_rate: float = 0.01
    momentum: float = 0.5
    weight_decay: float | None = None
    batch_size: int | None = None
    epochs: int = 60
    patience: int = 2
    device: str = "auto"

    join: ClassVar[str] = "product"

    def __post_init__(self) -> None:
        sizes = self.embedding, *self.hidden, self.batch_size or 1, self.epochs, self.patience
        if (
            min(sizes) < 1
            or not (self.learning_rate > 0 and 0 <= self.momentum < 1)
            or (self.weight_decay or 0) < 0
        ):
            raise InputError(f"A network's sizes and rates must be above zero: {self}.")
        if importlib.util.find_spec("torch") is None:
            raise InputError(
                "Networks need PyTorch. Install truelift's `neural` extra, or run: pip install torch"
            )

    def networks(
        self,
        encoder: Encoder,
        x: Features,
        targets: Array,
        weight: Array,
        members: Sequence[Array],
        outputs: list[int],
        loss: Any,
        rng: np.random.Generator,
        done: Callable[[int], None] = lambda _: None,
    ) -> list[FeatureNetwork]:
        """One trained network for each set of `members`."""
        import torch

        from truelift.models.neural import training

        dense = Dense.of(encoder)
        join = "concat" if self.join == "product" and not self.hidden else self.join
        shape = Architecture.of(join, self.embedding, self.hidden, outputs, dense, encoder)
        schedule = training.Schedule(
            self.learning_rate,
            self.momentum,
            self.weight_decay,
            self.batch_size,
            self.epochs,
            self.patience,
            self.device,
        )
        data = (dense(x.bins), x.ids, targets.astype(np.float32), (weight / weight.mean()).astype(np.float32))

        def fit(task: tuple[Sequence[Array], np.random.Generator]) -> list[Network]:
            torch.set_num_threads(1)  # On macOS, more can crash beside LightGBM's OpenMP.
            torch.set_flush_denormal(True)  # Decayed weights would otherwise slow a CPU many times over.
            trained = training.train(
                shape, data, task[0], loss, replace(schedule, device=str(device)), task[1]
            )
            done(len(trained))
            return trained

        with training.turn_on(self.device) as device:
            groups = [[rows] for rows in members] if device.type == "cpu" else [members]
            trained = in_parallel(fit, zip(groups, rng.spawn(len(groups)), strict=True))
        return [FeatureNetwork(dense, network) for group in trained for network in group]
