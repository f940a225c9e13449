"""The training loop in torch, for any network and device.

Several networks can train at once, stacked along a first axis. On a GPU that fills the card with
all the folds together, and the whole step is replayed as a CUDA graph.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from truelift.arrays import Array
from truelift.feedback import InputError
from truelift.models.neural.network import Architecture, Network
from truelift.threads import in_parallel

Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""From outputs and targets, each row's loss."""

_HELD_OUT, _MOST_HELD_OUT = 0.1, 30_000
_LEAST_GAIN = 3e-4  # Of the held-out loss, for a check to count as progress.
_PRECISION = {"ids": 120.0, "dense": 40.0, "weight": 2.0, "bias": 0.0}
_COLD = 0.01  # The share of ids hidden in training, so that id 0 learns to stand for a stranger.

_gpu_lock, _threads_lock = threading.Lock(), threading.Lock()
_threads_before: list[int] = []  # One entry for each fit under way.


@dataclass(frozen=True)
class Schedule:
    """`weight_decay` and `batch_size` follow the number of rows when left out."""

    learning_rate: float
    momentum: float
    weight_decay: float | None
    batch_size: int | None
    epochs: int
    patience: int
    device: str


def device_named(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {name} cannot be used here. Give auto, cpu, cuda or mps.") from error


@contextmanager
def turn_on(name: str) -> Iterator[torch.device]:
    """A device, for one fit. Fits on several threads share the CPU, but take turns on a GPU.

    A process may capture only one CUDA graph at a time, and MPS aborts if two threads use it at once.
    """
    with _threads_restored():
        if name != "cpu":
            with _gpu_lock:
                if (device := device_named(name)).type != "cpu":
                    yield device
                    return
        yield torch.device("cpu")


@contextmanager
def _threads_restored() -> Iterator[None]:
    """A fit sets torch to one thread for the whole process, so the last fit to end sets it back."""
    with _threads_lock:
        # A thread keeps the count that it first saw, so only a new one reads the process's.
        _threads_before.extend(in_parallel(lambda _: torch.get_num_threads(), [None]))
    try:
        yield
    finally:
        with _threads_lock:
            threads = _threads_before.pop()
            if not _threads_before:
                torch.set_num_threads(threads)


def _lookup(table: Tensor, ids: Tensor) -> Tensor:
    """Each form is the one whose gradient is both quick and repeatable on its device."""
    flat, stack = table.flatten(0, 1), torch.arange(len(table), device=table.device)[:, None]
    places = ids + stack * table.shape[1]
    if table.is_cuda:
        return torch.nn.functional.embedding(places, flat)
    return flat.index_select(0, places.flatten()).unflatten(0, ids.shape)


def train(
    architecture: Architecture,
    data: tuple[Array, Array, Array, Array],
    members: Sequence[Array],
    loss: Loss,
    schedule: Schedule,
    rng: np.random.Generator,
) -> list[Network]:
    """One network for each set of `members`, stopped early on some of its own rows.

    `data` holds the dense inputs, the ids, the targets and the weights of all the rows. What is
    checked, and kept, is a running average of the weights.
    """
    device, count = device_named(schedule.device), len(members)
    dense, ids, targets, weight = (torch.tensor(part, device=device) for part in data)
    size = min(map(len, members))
    held_out = max(1, min(int(_HELD_OUT * size), _MOST_HELD_OUT))
    shuffled = [torch.tensor(rng.permutation(member), device=device) for member in members]
    checking, fitting = (
        torch.stack([member[:held_out] for member in shuffled]),
        [member[held_out:] if size > 1 else member for member in shuffled],
    )
    batch = schedule.batch_size or int(np.clip(2 ** round(math.log2(size / 100)), 64, 4096))
    steps = int(np.clip(size // (2 * batch), 25, 200))

    starts = [architecture.initial(rng) for _ in members]
    weights = {
        n: torch.tensor(np.stack([s[n] for s in starts]), device=device, requires_grad=True)
        for n in starts[0]
    }
    average, best = ({name: w.detach().clone() for name, w in weights.items()} for _ in range(2))
    decay = {name: _decay(name, w, schedule, size) for name, w in weights.items()}
    descend = _adam(list(weights.values()), schedule)
    generator = torch.Generator(device).manual_seed(int(rng.integers(2**62)))

    def losses(w: dict[str, Tensor], rows: Tensor, known: Tensor | int = 1) -> Tensor:
        batch_dense, batch_ids, batch_targets, batch_weight = (
            part.index_select(0, rows.flatten()).unflatten(0, rows.shape)
            for part in (dense, ids, targets, weight)
        )
        outputs = architecture.forward(w, batch_dense, batch_ids * known, torch, _lookup, torch.relu_)
        return (loss(outputs, batch_targets) * batch_weight).mean(dim=1)

    rows = torch.zeros((count, batch), dtype=torch.long, device=device)
    known = torch.rand((count, batch, ids.shape[1]), generator=generator, device=device) > _COLD
    pace = 1 / steps

    def step() -> None:
        parts = list(weights.values())
        gradients = torch.autograd.grad(losses(weights, rows, known).sum(), parts)
        with torch.no_grad():
            descend(list(map(torch.addcmul, gradients, parts, decay.values())))
            torch._foreach_lerp_(list(average.values()), parts, pace)

    queues, run = [_batches(member, batch, generator) for member in fitting], None
    lowest, stale = torch.full((count,), math.inf, device=device), torch.zeros(count, device=device)
    for check in range(max(1, schedule.epochs * max(size // batch, 25) // steps)):
        for chosen in torch.stack([queue(steps) for queue in queues], dim=1):
            rows.copy_(chosen)
            run = run or (_as_graph(step, device) if device.type == "cuda" else step)
            run()
        with torch.no_grad():
            for name, w in weights.items() if not check else ():  # Forget the random start.
                average[name].copy_(w)
            now = losses(average, checking)
            live = stale < schedule.patience
            stale = torch.where(live & (now < lowest - _LEAST_GAIN * now.abs()), 0, stale + 1)
            better = live & (now < lowest)
            lowest = torch.where(better, now, lowest)
            for name, w in average.items():
                best[name] = torch.where(better[:, None, None], w, best[name])
        if (stale >= schedule.patience).all():
            break
    return [
        Network(architecture, {n: w[k].cpu().numpy().copy() for n, w in best.items()}) for k in range(count)
    ]


def _adam(weights: list[Tensor], schedule: Schedule) -> Callable[[list[Tensor]], None]:
    """Torch's functional Adam. Its optimiser class imports a compiler, which takes seconds."""
    means, squares = ([torch.zeros_like(w) for w in weights] for _ in range(2))
    counts = [w.new_zeros(()) for w in weights]
    rates: dict[str, Any] = {
        "lr": schedule.learning_rate,
        "beta1": schedule.momentum,
        "beta2": 0.999,
        "eps": 1e-8,
    }
    rates |= {
        "weight_decay": 0,
        "amsgrad": False,
        "maximize": False,
        "fused": True,
        "capturable": weights[0].is_cuda,
    }
    return lambda gradients: adam(weights, gradients, means, squares, [], counts, **rates)


def _decay(name: str, weights: Tensor, schedule: Schedule, rows: int) -> Tensor:
    """By default a normal prior, whose weight fades as the rows grow.

    The first places of an id's vector are nearly free, for how keen it is overall. The rest, which
    hold its tastes, must be earned.
    """
    decay = torch.full_like(weights[0, 0], _PRECISION[name.rstrip("0123456789.")] / rows)
    if name.startswith("ids"):
        decay[:2] = _PRECISION["weight"] / rows
    return decay if schedule.weight_decay is None else decay.fill_(schedule.weight_decay)


def _batches(rows: Tensor, size: int, generator: torch.Generator) -> Callable[[int], Tensor]:
    """Hands out batches from one shuffled pass over the rows after another."""
    left = rows[:0]

    def take(steps: int) -> Tensor:
        nonlocal left
        while len(left) < steps * size:
            left = torch.cat([left, rows[torch.randperm(len(rows), generator=generator, device=rows.device)]])
        taken, left = left[: steps * size], left[steps * size :]
        return taken.view(steps, size)

    return take


def _as_graph(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Left to itself, torch captures on one stream, of whichever device was current at its first capture."""
    with torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
            step()
        torch.cuda.current_stream().wait_stream(stream)
        # Other threads of the caller's may be using CUDA, which by default would spoil the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()

    def replay() -> None:
        with torch.cuda.device(device):
            graph.replay()

    return replay
