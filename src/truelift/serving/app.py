"""The service's routes."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import orjson
from starlette.requests import Request as Call
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from truelift.feedback import InputError, notice
from truelift.files import PathLike
from truelift.policy.arrivals import Arrival
from truelift.policy.live import load_policy
from truelift.serving import requests as shapes
from truelift.serving.desk import Desk
from truelift.serving.ledger import Unreachable
from truelift.serving.metrics import Metrics
from truelift.serving.service import Request, Service, Unknown
from truelift.tables.sheets import name_key

_BODY_SECONDS, _SWEEP_SECONDS = 10, 30
_JSON = "application/json"
Answering = Callable[[Call], Awaitable[Any]]


class Refused(InputError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"


@dataclass(frozen=True)
class _Endpoint:
    """As a plain ASGI application. Starlette's own wrappers would take a fifth of a decision's time."""

    respond: Callable[[Call], Awaitable[Response]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (await self.respond(Call(scope, receive)))(scope, receive, send)


class Routes:
    """Over a `service`, whose policy came from the file `policy`."""

    def __init__(self, service: Service, policy: PathLike, token: str | None) -> None:
        self.service, self.policy, self.desk = service, policy, Desk(service)
        self._authorization, self._metrics = f"Bearer {token}".encode() if token else None, Metrics(self.desk)

    def app(self) -> Router:
        posts: dict[str, Answering] = {
            "/decide": self.decide,
            "/batch": self.batch,
            "/rank": self.rank,
            "/outcomes": self.outcomes,
            "/reload": self.reload,
        }
        gets: dict[str, Answering] = {
            "/budget": self.budget,
            "/health": self.health,
            "/metrics": self.metrics,
            "/openapi.json": self.schema,
        }
        routes = [
            Route(path, _Endpoint(self._guarded(answer)), methods=[method])
            for method, paths in {"POST": posts, "GET": gets}.items()
            for path, answer in paths.items()
        ]
        return Router(routes, redirect_slashes=False, lifespan=self._running)

    def _guarded(self, answer: Answering) -> Callable[[Call], Awaitable[Response]]:
        async def endpoint(call: Call) -> Response:
            start = time.perf_counter()
            try:
                if answer != self.health:
                    self._check_caller(call)
                result = await answer(call)
            except InputError as error:
                status = getattr(error, "status", {Unreachable: 503, Unknown: 404}.get(type(error), 422))
                self._metrics.refused.labels(status).inc()
                hidden = (
                    answer == self.health
                )  # It needs no token, so it says nothing of the ledger's address.
                content = {
                    "send": False,
                    "error": "The ledger cannot be reached." if hidden else shapes.for_a_client(error),
                }
                return Response(
                    orjson.dumps(content),
                    status,
                    {"connection": "close"} if status in (401, 408, 413) else None,
                    _JSON,
                )
            self._metrics.seconds.observe(time.perf_counter() - start)
            return (
                result
                if isinstance(result, Response)
                else Response(result if isinstance(result, str) else orjson.dumps(result), media_type=_JSON)
            )

        return endpoint

    def _check_caller(self, call: Call) -> None:
        """With no token, only programs on this machine may call, and no web page that a browser here has
        open."""
        headers = dict(call.scope["headers"])
        if self._authorization:
            if not hmac.compare_digest(headers.get(b"authorization", b""), self._authorization):
                raise Refused(401, "Give the token, in the header 'Authorization: Bearer TOKEN'.")
            return
        host = headers.get(b"host", b"localhost").decode("latin-1")
        if b"origin" in headers or not (is_loopback(host) or is_loopback(host.rpartition(":")[0])):
            raise Refused(
                403,
                "Without a token, it answers only programs that call it as localhost. Set TRUELIFT_TOKEN.",
            )

    def _row(self, row: object) -> Arrival:
        return self.service.read(shapes.checked(row, _needed(self.service.weighing.columns)))

    def _request(self, body: object) -> Request:
        return Request(
            shapes.request_id_of(body), [self._row(shapes.field_of(body, "row", dict, "an object"))]
        )

    async def decide(self, call: Call) -> str:
        body = await _json(call)
        return (await self.desk.decide(lambda: [self._request(body)]))[0][0]

    async def batch(self, call: Call) -> str:
        bodies = shapes.list_of(await _json(call), "requests")
        answers = await self.desk.decide(lambda: _each("requests", self._request, bodies))
        return _listed([slots[0] for slots in answers])

    async def rank(self, call: Call) -> str:
        body = await _json(call)
        request_id, items = shapes.request_id_of(body), shapes.list_of(body, "items")
        user, slots = (
            shapes.field_of(body, "row", dict, "an object"),
            shapes.field_of(body, "slots", int, "a whole number", 1),
        )
        if not (item := self.service.weighing.policy.model.layout.roles.item) or slots < 1:
            raise InputError("Ranking needs a policy that was fitted with --item, and 'slots' of 1 or more.")

        def read() -> list[Request]:
            rows = _each("items", lambda one: self._row(user | one if isinstance(one, dict) else one), items)
            if len({row.ids[item] for row in rows}) < len(rows):
                raise InputError(f"'items' has one {item!r} twice. Give each once.")
            return [Request(request_id, rows, slots)]

        return _listed((await self.desk.decide(read))[0])

    async def outcomes(self, call: Call) -> dict[str, object]:
        body = await _json(call)
        request_id, slot = shapes.request_id_of(body), shapes.field_of(body, "slot", int, "a whole number", 0)
        spend = shapes.field_of(body, "spend", int | float, "a number", None)
        outcome = shapes.field_of(body, "outcome", dict, "an object", None)
        names = self.service.weighing.policy.model.layout.roles.observations[1:]
        if (
            (spend is None and not outcome)
            or isinstance(spend, bool)
            or not 0 <= (spend or 0) < 1e15
            or not 0 <= slot < shapes.BATCH_ROWS
        ):
            raise InputError("Give 'spend', the payout, as zero or more; or 'outcome'; or both.")
        if odd := [
            name for name in shapes.checked(outcome or {}, _needed(tuple(names))) if name not in names
        ]:
            raise InputError(
                f"'outcome' has {odd[0][:60]!r}, but the model's columns are {', '.join(names)}."
            )
        shapes.check_outcome(outcome or {}, self.service.weighing.policy.model.layout.roles)
        await self.desk.in_turn(lambda: self.service.report(request_id, slot, spend, outcome))
        return {"recorded": True}

    async def budget(self, _: Call) -> dict[str, Any]:
        return await self.desk.in_turn(self.service.budget)

    async def health(self, call: Call) -> dict[str, str]:
        await self.budget(call)
        return {"status": "ok"}

    async def metrics(self, call: Call) -> Response:
        budget = {}
        with suppress(Unreachable):
            budget = await self.budget(call)
        return Response(self._metrics.text(budget), media_type="text/plain; version=0.0.4")

    async def schema(self, _: Call) -> dict[str, Any]:
        return shapes.openapi(self.service.weighing, with_token=bool(self._authorization))

    async def reload(self, _: Call | None = None) -> dict[str, bool]:
        """The old policy answers until the new one is ready, and stays if that is faulty."""
        weighing = await asyncio.to_thread(lambda: self.service.swap(load_policy(self.policy)))
        await self.desk.in_turn(lambda: self.service.use(weighing))
        return {"reloaded": True}

    @asynccontextmanager
    async def _running(self, _: object) -> AsyncIterator[None]:
        tasks = {asyncio.create_task(self._sweep())}
        with suppress(
            AttributeError, RuntimeError, ValueError
        ):  # Windows has no such signal, nor has a thread.
            asyncio.get_running_loop().add_signal_handler(
                signal.SIGHUP, lambda: tasks.add(asyncio.create_task(self._reload_aloud()))
            )
        yield
        await self.desk.in_turn(self.service.ledger.close)
        for task in tasks:
            task.cancel()

    async def _reload_aloud(self) -> None:
        try:
            await self.reload()
            notice(f"Serving the new {self.policy}, from {time.strftime('%F %T')}.")
        except InputError as error:
            notice(f"Still serving the old policy. {error}")

    async def _sweep(self) -> None:
        ages = [age for age in (self.service.settings.lapse, self.service.settings.keep) if age]
        while ages:
            more = False
            with suppress(Unreachable):
                more = await self.desk.in_turn(self.service.sweep)
            await asyncio.sleep(0.05 if more else min(_SWEEP_SECONDS, *ages))


@lru_cache(maxsize=8)
def _needed(columns: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(name_key, columns))


def _each(name: str, read: Callable[[Any], Any], bodies: list[Any]) -> list[Any]:
    found = []
    for place, body in enumerate(bodies):
        try:
            found.append(read(body))
        except InputError as error:
            raise InputError(f"{name}[{place}]: {error} Nothing was decided.") from None
    return found


def _listed(answers: list[str]) -> str:
    return f'{{"decisions":[{",".join(answers)}]}}'


async def _json(call: Call) -> Any:
    too_large = f"A body may have {shapes.BODY_BYTES:,} bytes. Split the batch."
    if int(dict(call.scope["headers"]).get(b"content-length", 0)) > shapes.BODY_BYTES:
        raise Refused(413, too_large)
    body, more = bytearray(), True
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while more:
                message = await call.receive()
                body += message.get("body", b"")
                more = message.get("more_body", False)
                if len(body) > shapes.BODY_BYTES:
                    raise Refused(413, too_large)
        return orjson.loads(body)
    except TimeoutError:
        raise Refused(408, f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
    except orjson.JSONDecodeError as error:
        raise Refused(400, f"The body is not JSON: {error.msg}. For a blank, give null.") from None
