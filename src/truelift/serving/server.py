"""`serve`: a policy, listening."""

from __future__ import annotations

import datetime as dt
import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import polars as pl

from truelift.display import printable
from truelift.events.clock import Clock, span_of
from truelift.feedback import InputError, notice
from truelift.files import PathLike
from truelift.policy.budget import Budget
from truelift.policy.live import load_policy
from truelift.reporting.budgets import flags
from truelift.spelling.values import Reading

_LEAST_TOKEN = 16
SERVER: dict[str, Any] = {
    "access_log": False,
    "log_level": "warning",
    "server_header": False,
    "proxy_headers": False,
    "ws": "none",
    "date_header": False,
    "timeout_graceful_shutdown": 15,
}


def serve(
    policy: PathLike,
    ledger: PathLike,
    budget: Budget | None = None,
    *,
    until: str | dt.datetime | None = None,
    profile: Sequence[float] = (),
    holdout: float | None = None,
    explore: float | None = None,
    as_of: str | None = None,
    lapse: str | dt.timedelta | None = None,
    keep: str | dt.timedelta | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
) -> None:
    """Answer requests over HTTP, within limits, until it is stopped. It needs the extra `serve`.

    Args:
        policy: A policy file.
        ledger: A SQLite file, which is made if need be, or a PostgreSQL URL.
        budget: Limits for the whole campaign. Each replaces the policy's own of that kind.
        until: Pace the limits to last until this time, in UTC unless it states a zone. Nothing is sent later.
        profile: The relative traffic in each equal part of a day, from midnight in UTC.
        holdout: The share of people who get nothing. By default, the policy's.
        explore: The share who get a random offer. By default, the policy's.
        as_of: The field or date from which ages are counted. `today` moves on each day.
        lapse: A send that nobody has reported on for this long, such as `7d`, is taken as unused.
        keep: Forget each decision's row after this long. By default it is kept.
        host: The address to listen on. Any but loopback needs a token.
        port: 0 takes a free one.
        token: What callers must give as a bearer token. By default, `TRUELIFT_TOKEN`.

    Returns:
        None, once it has been stopped.

    Examples:
        >>> tl.plan(model, shop.audience, coupon).freeze().save("coupon.policy")
        >>> try:
        ...     tl.serve("coupon.policy", "coupon.ledger", tl.Budget(spend=500), host="0.0.0.0")
        ... except tl.InputError as error:
        ...     print(error)
        Anyone who can reach 0.0.0.0 could spend the budget...
    """
    try:
        import uvicorn

        from truelift.serving.app import Routes, is_loopback
        from truelift.serving.ledger import Ledger
        from truelift.serving.service import Service
        from truelift.serving.settings import Settings
    except ImportError:
        raise InputError("The service needs its web server. Run: pip install 'truelift[serve]'") from None

    token, budget = token or os.environ.get("TRUELIFT_TOKEN"), budget or Budget()
    if (token or not is_loopback(host)) and len(token or "") < _LEAST_TOKEN:
        raise InputError(
            f"Anyone who can reach {host} could spend the budget. Set TRUELIFT_TOKEN to a secret of "
            f"{_LEAST_TOKEN} characters or more."
        )
    if budget.share is not None or budget.overspend_risk or budget.offers:
        raise InputError(
            "A service counts totals, so it takes no share of the rows, --overspend-risk or --offer. Give "
            "--budget as a count, and the others to `plan` as it freezes the policy."
        )
    if len(profile) and until is None:
        raise InputError("--profile is for pacing. Give the campaign's end as --until.")
    profile = [float(part) for part in profile]
    given = {
        f.name: value for f in fields(budget) if (value := getattr(budget, f.name)) not in (None, (), {})
    }
    lapse_after, keep_for = (
        None if span is None else span_of(span, flag) / 1e6
        for flag, span in {"--lapse": lapse, "--keep": keep}.items()
    )
    settings = Settings(
        given, None if until is None else _end(until), profile, holdout, explore, as_of, lapse_after, keep_for
    )
    loaded = load_policy(policy)
    with _listening(host, port) as listener:
        service = Service(loaded, Ledger(str(ledger)), settings)
        limits = flags(replace(service.weighing.budget, share=None, offers=())) or "none"
        print(
            f"Listening on http://{host}:{listener.getsockname()[1]}. Limits: {printable(limits)}",
            file=sys.stderr,
        )
        config = uvicorn.Config(Routes(service, policy, token).app(), **SERVER)
        # The server stops cleanly on these, and then raises them again, which must do nothing.
        stops = (
            (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        )
        handlers = {stop: signal.signal(stop, lambda *_: None) for stop in stops}
        gc.freeze()  # Looking through the model and the modules would hold up requests.
        try:
            uvicorn.Server(config).run([listener])
        finally:
            for stop, handler in handlers.items():
                signal.signal(stop, handler)


def _end(until: str | dt.datetime) -> float:
    end = Clock(None).read(pl.Series("--until", [until]), Reading()).dt.epoch("us")[0] / 1e6
    if end <= time.time():
        notice(f"--until {until} has passed, so nothing will be sent. A time with no zone is in UTC.")
    return float(end)


def _listening(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host."
        ) from None
