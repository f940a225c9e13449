"""Work spread over the cores: one task to a thread and one thread to a task, so cores change no result."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

Task = TypeVar("Task")
T = TypeVar("T")

_lock, _limit, _users = threading.Lock(), ExitStack(), 0


_WORKER = "truelift"


def in_worker() -> bool:
    """Whether this is one of our own threads, so that the cores are already shared out."""
    return threading.current_thread().name.startswith(_WORKER)


def cores() -> int:
    """The cores to use. `OMP_NUM_THREADS` lowers it, as it does for the libraries underneath."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(available, int(limit)) if limit.isdigit() and int(limit) else available


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so the first caller sets it and the last one lifts it."""
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(_libraries().limit(limits=1, user_api="blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()


def ahead(work: Callable[[Task], T], tasks: Iterable[Task], threads: int) -> Iterator[T]:
    """The results in order, with only as many under way as keep the threads busy."""
    pool, running = ThreadPoolExecutor(threads, _WORKER), deque[Future[T]]()
    try:
        for task in tasks:
            running.append(pool.submit(work, task))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def in_parallel(work: Callable[[Task], T], tasks: Iterable[Task], threads: int | None = None) -> list[T]:
    with _one_blas_thread():
        return list(ahead(work, tasks, threads or cores()))
