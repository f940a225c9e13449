"""Shards on a Spark cluster, through the DataFrame API alone.

Between steps a shard travels as one cell that holds its Arrow bytes, so Spark needs to know none of
its types. Every step is a pure function of its rows, so a retried task changes nothing.
"""

from __future__ import annotations

import inspect
import pickle
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, reduce
from itertools import accumulate
from typing import Any, TypeVar

import polars as pl
import pyarrow as pa
from pyspark import StorageLevel, cloudpickle
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from truelift.feedback import InputError
from truelift.tables.shards import ROW, Shards, Transform, batched, to_bytes

T = TypeVar("T")

_CELL = "key long, shard binary"
_FAN_IN = 32  # The most results that meet in one place.
_PARTITION_BITS = 33  # Where monotonically_increasing_id keeps the partition's number.


@lru_cache(maxsize=8)
def _loaded(payload: bytes) -> Any:
    """A worker unpacks a step, with any model in it, once and not once a task.

    These bytes only ever pass between a job's own driver and workers.
    """
    return pickle.loads(payload)


def _arrow_schema(schema: Any) -> pa.Schema:
    """With timestamps in UTC, which early releases of Spark 4 assume and later ones must be told."""
    asks_zone = "timezone" in inspect.signature(to_arrow_schema).parameters
    return to_arrow_schema(schema, timezone="UTC") if asks_zone else to_arrow_schema(schema)


def _cells(pairs: Iterable[tuple[int, bytes]]) -> Iterator[pa.RecordBatch]:
    for key, content in pairs:
        yield pa.record_batch({"key": pa.array([key], pa.int64()), "shard": pa.array([content], pa.binary())})


def _contents(batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    return (cell.as_py() for batch in batches for cell in batch["shard"])


def _stored(batches: Iterable[pa.RecordBatch]) -> Iterator[pl.DataFrame]:
    return map(pl.read_ipc, _contents(batches))


def _raw(batches: Iterable[pa.RecordBatch]) -> Iterator[pl.DataFrame]:
    return (frame.rechunk() for frame in batched(map(pl.DataFrame, batches)))


@contextmanager
def _plain_errors() -> Iterator[None]:
    """A fault in the input that a worker met, without the cluster's tracebacks around it.

    Spark brings back only the text of a worker's exception, so the class is found by its name there.
    """
    try:
        yield
    except Exception as error:
        if found := re.search(r"truelift\.feedback\.InputError: (.*)", str(error)):
            raise InputError(found[1]) from None
        raise


class _Cache:
    """A persisted DataFrame, released when nothing needs it any more."""

    def __init__(self, table: Any) -> None:
        self.table = table.persist(StorageLevel.DISK_ONLY)
        weakref.finalize(self, _release, self.table).atexit = False


def _release(table: Any) -> None:
    with suppress(Exception):  # The session may have ended first.
        table.unpersist()


class SparkShards(Shards):
    """`empty` is the frame with no rows, which shows the columns without running anything."""

    def __init__(
        self,
        table: Any,
        empty: pl.DataFrame,
        partitions: int,
        caches: tuple[_Cache, ...],
        read: Callable[[Iterable[pa.RecordBatch]], Iterator[pl.DataFrame]] = _stored,
        steps: tuple[bytes, ...] = (),
    ) -> None:
        self._table, self._empty, self._partitions = table, empty, partitions
        self._caches, self._read, self._steps = caches, read, steps

    def map(self, transform: Transform) -> SparkShards:
        steps = *self._steps, cloudpickle.dumps(transform)
        return SparkShards(
            self._table, transform(self._empty), self._partitions, self._caches, self._read, steps
        )

    def _run(
        self, finish: Callable[[Iterator[pl.DataFrame]], Iterator[pa.RecordBatch]], schema: Any = _CELL
    ) -> Any:
        read, steps = self._read, self._steps

        def work(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            return finish(reduce(lambda frames, step: map(_loaded(step), frames), steps, read(batches)))

        return self._table.mapInArrow(work, schema)

    def _cached(self, table: Any, partitions: int) -> SparkShards:
        cache = _Cache(table)
        return SparkShards(cache.table, self._empty, partitions, (*self._caches, cache))

    def keep(self, label: str | None = None, *, sparing: bool = False) -> SparkShards:
        if self._read is _stored and not self._steps:
            return self
        return self._cached(
            self._run(lambda frames: _cells((0, to_bytes(f)) for f in frames)), self._partitions
        )

    def gather(self, summarise: Callable[[pl.DataFrame], T], merge: Callable[[T, T], T]) -> T:
        def merged(results: Iterator[T]) -> Iterator[pa.RecordBatch]:
            return _cells((0, cloudpickle.dumps(reduce(merge, results, first))) for first in results)

        table, partitions = (self._run(lambda frames: merged(map(summarise, frames))), self._partitions)
        while partitions > _FAN_IN:
            partitions = -(-partitions // _FAN_IN)
            table = table.repartition(partitions).mapInArrow(
                lambda cells: merged(map(pickle.loads, _contents(cells))), _CELL
            )
        with _plain_errors():
            results = [pickle.loads(row.shard) for row in table.collect()]
        return reduce(merge, results) if results else summarise(self._empty)

    def regroup(self, column: str) -> SparkShards:
        kept = self.keep()
        groups = max(self._partitions, kept._group_count())

        def scatter(frames: Iterator[pl.DataFrame]) -> Iterator[pa.RecordBatch]:
            group = (pl.col(column) % groups).alias("__group__")
            return _cells((key, to_bytes(part)) for frame in frames for (key,), part in frame.group_by(group))

        def join(cells: pa.Table) -> pa.Table:
            frame = pl.concat(_stored(cells.to_batches())).sort(ROW)
            return pa.Table.from_batches(_cells([(0, to_bytes(frame))]))

        return kept._cached(
            kept._run(scatter).repartition(groups, "key").groupBy("key").applyInArrow(join, _CELL), groups
        )

    def in_order(self) -> SparkShards:
        return self

    def deliver(self, kind: Callable[[pl.DataFrame], Any]) -> Any:
        signed = self.map(
            lambda frame: frame.cast({pl.selectors.unsigned_integer(): pl.Int64, pl.Null: pl.String})
        )
        schema = from_arrow_schema(signed._empty.to_arrow().schema)
        types = _arrow_schema(schema)
        result = signed._run(
            lambda frames: (b for f in frames for b in f.to_arrow().cast(types).to_batches()), schema
        )
        weakref.finalize(result, len, self._caches)  # The scores stay cached for as long as the result lives.
        return result


def open_spark(source: Any) -> tuple[Callable[[list[str]], Shards], Callable[[], pl.DataFrame]]:
    """A DataFrame's `select` and `head`, as `Table` wants them. Rows are numbered in partition order."""
    numbered = _Cache(source.withColumn(ROW, sql.monotonically_increasing_id()))

    @cache
    def starts() -> list[int]:
        sizes = dict(numbered.table.groupBy(sql.shiftright(ROW, _PARTITION_BITS)).count().collect())
        return list(accumulate((sizes.get(part, 0) for part in range(max(sizes, default=0) + 1)), initial=1))

    def select(wanted: list[str]) -> Shards:
        table = numbered.table.select(ROW, *("`" + name.replace("`", "``") + "`" for name in wanted))
        first = pl.Series(starts())
        empty = pl.DataFrame(_arrow_schema(table.schema).empty_table())

        def number(frame: pl.DataFrame) -> pl.DataFrame:
            partition, place = frame[ROW] // 2**_PARTITION_BITS, frame[ROW] % 2**_PARTITION_BITS
            return frame.with_columns(
                (first.gather(partition) + place).alias(ROW),
                pl.selectors.datetime(time_zone="*").dt.convert_time_zone("UTC"),
            )

        return SparkShards(table, empty, len(first) - 1, (numbered,), _raw).map(number)

    texts = [name for name, dtype in source.dtypes if dtype == "string"]
    return select, lambda: select(texts).filter(pl.col(ROW) <= 2_000).collect().drop(ROW)
