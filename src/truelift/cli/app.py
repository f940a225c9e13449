"""The Typer application, and how a command shows its results, notices and progress."""

from __future__ import annotations

import dataclasses
import inspect
import json
import logging
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Annotated, Any

import typer

import truelift
from truelift import feedback

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="""\b
Try it on a simulated shop, then on your own log:
  truelift demo
  truelift run log.csv --treatment sent --engagement redeemed --outcome bought \\
      --id customer --margin 20 --cost 5 --budget 30% --out results""",
)


def _version(asked: bool) -> None:
    if asked:
        print(truelift.__version__)
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Who should get an incentive, and what it really earns."""


def command(example: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Register a command. A parameter whose type is a dataclass stands for all of its flags."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(function).parameters.values()
        groups: dict[str, Any] = {p.name: p.annotation for p in own if dataclasses.is_dataclass(p.annotation)}
        flags = {name: inspect.signature(group).parameters for name, group in groups.items()}
        flat = [
            q.replace(kind=q.KEYWORD_ONLY)
            for p in own
            for q in (flags[p.name].values() if p.name in flags else [p])
        ]

        @wraps(function)
        def call(**given: Any) -> None:
            built = {
                name: group(**{flag: given.pop(flag) for flag in flags[name]})
                for name, group in groups.items()
            }
            with feedback.listening(), _terminal():
                function(**given, **built)

        call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
        call.__annotations__ = {p.name: p.annotation for p in flat}
        lines = textwrap.wrap(f"truelift {example}", 84, break_on_hyphens=False)
        app.command(epilog="\b\nExample:\n  " + " \\\n      ".join(lines))(call)
        return function

    return register


def show(result: Any, as_json: bool = False) -> None:
    """Results go to standard output."""
    print(json.dumps(result.to_dict(), indent=1, allow_nan=False) if as_json else result)


def wrote(*paths: object) -> None:
    print(f"Wrote {', '.join(map(str, paths))}", file=sys.stderr)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from truelift.display import printable

        print(f"Note: {printable(record.getMessage())}", file=sys.stderr)


@contextmanager
def _terminal() -> Iterator[None]:
    """Notices and progress go to standard error."""
    handler = _Notices()
    feedback.logger.addHandler(handler)
    token = feedback.meter.set(_bar if sys.stderr.isatty() else feedback.meter.get())
    try:
        yield
    finally:
        feedback.meter.reset(token)
        feedback.logger.removeHandler(handler)


@contextmanager
def _bar(label: str, total: int | None) -> Iterator[feedback.Step]:
    from rich import progress
    from rich.console import Console

    count = "{task.completed:,.0f}" + (" rows" if total is None else "/{task.total:,.0f}")
    columns = label, progress.BarColumn(), count, progress.TimeElapsedColumn()
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.advance(task, done)
