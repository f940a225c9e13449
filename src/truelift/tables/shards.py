"""A table in pieces. Work written over `Shards` runs alike in memory, from disk and on a cluster."""

from __future__ import annotations

import io
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, reduce
from itertools import chain, islice
from typing import Any, TypeAlias, TypeVar

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.feedback import InputError, progress
from truelift.threads import ahead, cores

T = TypeVar("T")
Transform: TypeAlias = Callable[[pl.DataFrame], pl.DataFrame]

ROW = "__row__"
BATCH_ROWS = 250_000
BATCH_CELLS = 6_000_000
MEMORY_BYTES = 256 * 2**20  # Of one kept table. The rest goes to a temporary file.
GROUP_BYTES = 64 * 2**20
_AT_ONCE = 3
_SHORT_ROWS = 10_000  # With fewer, the work on each column costs more than that on its cells.


class Shards(ABC):
    """Frames with the same columns. There is always at least one, though it may have no rows."""

    @abstractmethod
    def map(self, transform: Transform) -> Shards:
        """Each frame transformed, anew on every pass."""

    @abstractmethod
    def keep(self, label: str | None = None, *, sparing: bool = False) -> Shards:
        """The same frames, computed once. `label` names the work in a progress bar.

        `sparing` may cut them smaller and leaves most on disk, for rows that only a few more passes read.
        """

    @abstractmethod
    def gather(self, summarise: Callable[[pl.DataFrame], T], merge: Callable[[T, T], T]) -> T:
        """One small result, merged from those of the frames."""

    @abstractmethod
    def regroup(self, column: str) -> Shards:
        """The same rows, with those that share a value of a whole-number column in one frame."""

    @abstractmethod
    def in_order(self) -> Shards:
        """The rows back in the order of the input, where the input has one."""

    @abstractmethod
    def deliver(self, kind: Callable[[pl.DataFrame], Any]) -> Any:
        """The rows as the caller's kind of table."""

    def total(self, summarise: Callable[[pl.DataFrame], Any]) -> Any:
        return self.gather(summarise, lambda a, b: a + b)

    def collect(self) -> pl.DataFrame:
        """All the rows in one frame. Only for rows that are known to be few."""
        return pl.concat(self.total(lambda frame: [frame]))

    def filter(self, condition: pl.Expr) -> Shards:
        return self.map(lambda frame: frame.filter(condition))

    def _group_count(self) -> int:
        return int(self.total(lambda frame: frame.estimated_size()) // GROUP_BYTES + 1)


class LocalShards(Shards):
    """Shards on this machine, with at most `MEMORY_BYTES` of each kept table in memory."""

    def __init__(
        self, frames: Callable[[], Iterable[pl.DataFrame]], steps: tuple[Transform, ...] = ()
    ) -> None:
        self._frames, self._steps = frames, steps

    @classmethod
    def of(cls, frame: pl.DataFrame) -> LocalShards:
        return cls(lambda: [frame])

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return self._results(lambda frame: frame)

    def _results(self, finish: Callable[[pl.DataFrame], T]) -> Iterator[T]:
        """Several frames are worked on at once, but so few that memory stays flat."""

        def work(frame: pl.DataFrame) -> T:
            return finish(reduce(lambda done, step: step(done), self._steps, frame))

        frames = iter(self._frames())
        first = list(islice(frames, 2))
        if len(first) < 2:
            return map(work, first)
        return ahead(work, chain(iter(first), frames), min(cores(), _AT_ONCE))

    def map(self, transform: Transform) -> LocalShards:
        return LocalShards(self._frames, (*self._steps, transform))

    def keep(self, label: str | None = None, *, sparing: bool = False) -> LocalShards:
        store = _Store(MEMORY_BYTES / 8 if sparing else MEMORY_BYTES)
        pieces: list[Callable[[], pl.DataFrame]] = []
        with progress(label or "Working") as step:
            for frame in self:
                pieces += map(store.put, slices(frame, 8) if sparing else [frame])
                step(len(frame))
        return LocalShards(lambda: (piece() for piece in pieces))

    def gather(self, summarise: Callable[[pl.DataFrame], T], merge: Callable[[T, T], T]) -> T:
        return reduce(merge, self._results(summarise))

    def regroup(self, column: str) -> LocalShards:
        kept = self.keep()
        return kept._buckets(pl.col(column) % kept._group_count())

    def in_order(self) -> LocalShards:
        return self._buckets(pl.col(ROW) // BATCH_ROWS).map(lambda frame: frame.sort(ROW))

    def deliver(self, kind: Callable[[pl.DataFrame], Any]) -> Any:
        return kind(self.collect())

    def _buckets(self, bucket: pl.Expr) -> LocalShards:
        store, empty = _Store(MEMORY_BYTES), pl.DataFrame()
        buckets: dict[Any, list[Callable[[], pl.DataFrame]]] = {}
        for frame in self:
            empty = frame.clear()
            for key, part in frame.group_by(bucket.alias("__bucket__"), maintain_order=True):
                buckets.setdefault(key, []).append(store.put(part))
        groups = [buckets[key] for key in sorted(buckets)] or [[lambda: empty]]
        return LocalShards(lambda: (pl.concat(p() for p in group).rechunk() for group in groups))


class _Store:
    """Frames in memory up to a limit, then in a file that has no name and so outlives nothing."""

    def __init__(self, room: float) -> None:
        self._room = room
        self._position = threading.Lock()  # The file has one position, whichever thread moves it.

    def put(self, frame: pl.DataFrame) -> Callable[[], pl.DataFrame]:
        self._room -= frame.estimated_size()
        if self._room >= 0:
            return lambda: frame
        content = to_bytes(frame)
        try:
            with self._position:
                start = self._file.seek(0, io.SEEK_END)
                size = self._file.write(content)
                self._file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot keep working rows in {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space there, or set TMPDIR to a larger disk."
            ) from error
        return lambda: self._read(start, size)

    @cached_property
    def _file(self) -> io.BufferedRandom:
        unbuffered = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, unbuffered.close)
        return io.BufferedRandom(unbuffered, 2**16)

    def _read(self, start: int, size: int) -> pl.DataFrame:
        with self._position:
            self._file.seek(start)
            content = self._file.read(size)
        return pl.read_ipc(content)


def to_bytes(frame: pl.DataFrame) -> bytes:
    return frame.write_ipc(None).getvalue()


def batch_rows(columns: int) -> int:
    return max(1, min(BATCH_ROWS, BATCH_CELLS // max(columns, 1)))


def slices(frame: pl.DataFrame, parts: int = 1) -> Iterator[pl.DataFrame]:
    """Batches, each cut into so many `parts` unless they would be short."""
    batch = batch_rows(frame.width)
    size = max(-(-batch // parts), min(batch, _SHORT_ROWS))
    return (frame.slice(start, size) for start in range(0, max(len(frame), 1), size))


def batched(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Small frames, joined into fewer and larger ones."""
    parts: list[pl.DataFrame] = []
    for frame in frames:
        if sum(map(len, parts)) >= batch_rows(frame.width):
            yield pl.concat(parts)
            parts = []
        parts.append(frame)
    if parts:
        yield pl.concat(parts)


def pack(**arrays: Array) -> list[pl.Series]:
    """Arrays as columns. A matrix is one column, left out where it has no width."""
    return [
        pl.Series(name, array.ravel()).reshape((len(array), array.shape[1]))
        if array.ndim > 1
        else pl.Series(name, array)
        for name, array in arrays.items()
        if 0 not in array.shape[1:]
    ]


def unpack(frame: pl.DataFrame, name: str) -> Array:
    """The array that `pack` stored."""
    if name not in frame.columns:
        return np.zeros((len(frame), 0), np.uint8)
    return frame.get_column(name).to_numpy()
