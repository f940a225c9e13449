"""Requests that arrive together are scored together, and share one transaction."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from truelift.serving.ledger import Unreachable
from truelift.serving.requests import BATCH_ROWS
from truelift.serving.service import Request, Service

T = TypeVar("T")
_MOST_WAITING = 5_000


class _Waiting(NamedTuple):
    """`read` gives its requests, by whichever policy is serving when their turn comes."""

    read: Callable[[], list[Request]]
    answer: asyncio.Future[list[list[str]]]


class Desk:
    """The one way to the service from the event loop. `decided` counts new decisions by offer, from 1."""

    def __init__(self, service: Service) -> None:
        self.service, self.decided = service, Counter[int]()
        self._waiting: list[_Waiting] = []
        self._turn = asyncio.Lock()
        self._worker: asyncio.Task[None] | None = None

    async def decide(self, read: Callable[[], list[Request]]) -> list[list[str]]:
        if len(self._waiting) >= _MOST_WAITING:
            raise Unreachable("Too many requests are waiting. Try again, with the same request_id.")
        self._waiting.append(waiting := _Waiting(read, asyncio.get_running_loop().create_future()))
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await waiting.answer

    async def in_turn(self, work: Callable[[], T]) -> T:
        async with self._turn:
            return await self._with_ledger(work)

    async def _with_ledger(self, work: Callable[[], T]) -> T:
        """A server may be slow to answer, so it is asked from a thread. For a file, that costs more than it
        saves."""
        return work() if self.service.ledger.file else await asyncio.to_thread(work)

    async def _work(self) -> None:
        while self._waiting:
            gathered = 0
            while gathered < len(self._waiting) < BATCH_ROWS // 4:  # Until a turn of the loop brings no more.
                gathered = len(self._waiting)
                for _ in range(2):
                    await asyncio.sleep(0)
            async with self._turn:
                await self._answer(self._next_batch())

    def _next_batch(self) -> list[tuple[_Waiting, list[Request]]]:
        batch, rows, taken = [], 0, 0
        while taken < len(self._waiting) and rows < BATCH_ROWS:
            waiting, taken = self._waiting[taken], taken + 1
            try:
                batch.append((waiting, requests := waiting.read()))
                rows += sum(len(request.rows) for request in requests)
            except Exception as error:
                _fail(waiting, error)
        del self._waiting[:taken]
        return batch

    async def _answer(self, batch: list[tuple[_Waiting, list[Request]]]) -> None:
        if not (requests := [request for _, its in batch for request in its]):
            return
        try:
            weighed = self.service.weigh(requests)
            answers, made = await self._with_ledger(lambda: self.service.decide(requests, weighed))
        except Exception as error:
            if len(batch) > 1 and not isinstance(error, Unreachable):  # One row must not spoil the others.
                for one in batch:
                    await self._answer([one])
            for waiting, _ in batch:
                _fail(waiting, error)
            return
        self.decided.update(decision.offer for decision in made)
        remaining = iter(answers)
        for waiting, its in batch:
            answer = [next(remaining) for _ in its]
            if not waiting.answer.done():
                waiting.answer.set_result(answer)


def _fail(waiting: _Waiting, error: Exception) -> None:
    if not waiting.answer.done():
        waiting.answer.set_exception(error)
