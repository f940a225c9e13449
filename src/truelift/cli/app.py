"""The Typer application, and how a command shows its results, notices and progress."""

from __future__ import annotations

import inspect
import json
import logging
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Protocol

import typer
from typer.core import TyperCommand

import truelift
from truelift import feedback
from truelift.cli.config import load
from truelift.cli.flags import FileFlags
from truelift.display import printable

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


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """A usage error repeats the word that it did not expect, which may hold a password."""
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if hasattr(error, "message"):
                error.message = feedback.without_passwords(error.message)
            raise


_CONFIG = inspect.Parameter(
    "config",
    inspect.Parameter.KEYWORD_ONLY,
    default=None,
    annotation=Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.toml", help="Take flags from this job file.", is_eager=True, callback=load
        ),
    ],
)


class Printable(Protocol):
    def to_dict(self) -> Mapping[str, object]: ...


def command(example: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Register a command. A parameter whose type is a dataclass stands for all of its flags."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        @wraps(function)
        def call(config: Path | None, **given: object) -> None:
            with feedback.listening(), _terminal():
                _call(function, given)

        # The flags for awkward files are seldom needed, so the help lists them last.
        named = {flag.name: flag for flag in _flags(function)}  # Two groups may share one.
        flags = sorted([*named.values(), _CONFIG], key=lambda flag: hasattr(FileFlags, flag.name))
        call.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
        call.__annotations__ = {flag.name: flag.annotation for flag in flags}
        lines = textwrap.wrap(f"truelift {example}", 84, break_on_hyphens=False)
        app.command(cls=_Command, epilog="\b\nExample:\n  " + " \\\n      ".join(lines))(call)
        return function

    return register


def _flags(function: Callable[..., object]) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(function).parameters.values():
        if is_dataclass(group := parameter.annotation) and callable(group):
            yield from _flags(group)
        else:
            yield parameter.replace(kind=parameter.KEYWORD_ONLY)


def _call(function: Callable[..., object], given: Mapping[str, object]) -> object:
    """Call a command, or build a group, from the values of all the flags."""
    kinds = {name: parameter.annotation for name, parameter in inspect.signature(function).parameters.items()}
    groups = {
        name: _call(kind, given) for name, kind in kinds.items() if is_dataclass(kind) and callable(kind)
    }
    return function(**groups, **{name: given[name] for name in kinds if name not in groups})


def show(result: Printable, as_json: bool) -> None:
    """Results go to standard output."""
    print(json.dumps(result.to_dict(), indent=1, allow_nan=False) if as_json else result)


def wrote(*paths: object) -> None:
    written = ", ".join(feedback.without_passwords(str(path)) for path in paths if path)
    print(f"Wrote {written}", file=sys.stderr)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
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
