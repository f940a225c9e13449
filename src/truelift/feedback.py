"""How the library speaks: an error for bad input, notices, and progress on long work."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Step: TypeAlias = Callable[[int], None]
Meter: TypeAlias = Callable[[str, int | None], AbstractContextManager[Step]]

logger = logging.getLogger("truelift")
meter: ContextVar[Meter] = ContextVar("meter", default=lambda *_: nullcontext(lambda _: None))
_heard: ContextVar[list[str] | None] = ContextVar("heard", default=None)
_silent: ContextVar[bool] = ContextVar("silent", default=False)
on_command_line: ContextVar[bool] = ContextVar("on_command_line", default=False)

# A message names a setting by its flag. These say how the same setting is written in Python.
_SWITCHES = {"blank_as_zero", "accept_shift", "dose"}
_LISTS = {"ignore", "features", "adjust_for", "offers", "guardrails"}
_RENAMED = {"offer": "offers", "label": "labels", "budget": "share", "score": "scores", "send": "sends"}
_RENAMED |= {"guardrail": "guardrails", "guardrail-cost": "guardrail_costs", "limit": "guardrail_limits"}
_HOMES = dict.fromkeys(("encoding", "separator", "decimal", "date_order", "sheet"), "Reading")
_HOMES |= dict.fromkeys(
    (
        "share",
        "spend",
        "per_user",
        "min_roi",
        "overspend_risk",
        "guardrail_limits",
        "cap",
        "min_sends",
        "spend_by",
        "exclude",
        "eligible",
    ),
    "Budget",
)
_CHOICES = "min|max|learn|dmy|mdy|today|click|redemption|exposure|count|amount|COLUMN"
_QUOTED = r"(?<!\w)(?:'(?:[^'\\]|\\.)*'|\"(?:[^\"\\]|\\.)*\")(?!\w)"
_PASSWORD = re.compile(r"(:/+[^:/@\s]*:)(?:\S*|[^@#]*)(?=@)|([?&](?:ssl)?password=)[^&#\s]*")
_FLAG = re.compile(
    rf"{_QUOTED}|(?<![^\s(])--(?P<flag>[a-z]+(?:-[a-z]+)*)"
    rf"(?: (?P<value>{_QUOTED}|\d+(?:\.\d+)?%?|(?:{_CHOICES})\b|\w+=\w+))?"
)


def without_passwords(text: str) -> str:
    """With that of any database's URL hidden."""
    return _PASSWORD.sub(r"\1\2***", text)


def worded(message: str) -> str:
    """A message for whoever is reading: `--ignore 'a,b'` is `ignore=['a', 'b']` to a Python caller."""
    return message if on_command_line.get() else _FLAG.sub(_as_argument, message)


def _as_argument(found: re.Match[str]) -> str:
    if not found["flag"]:  # The user's own text.
        return found[0]
    name, value = _RENAMED.get(found["flag"], found["flag"].replace("-", "_")), found["value"] or ""
    if name == "replace":
        return "Replace(url=...)"
    if name in _SWITCHES:
        value = "True"
    elif value == "COLUMN":
        value = "..."
    elif name in _LISTS and value:
        value = repr([part for part in value.strip("'\"").split(",") if part])
    elif "=" in value and value[0] not in "'\"":
        key, amount = value.split("=")
        value = f"{{{key!r}: {amount}}}"
    elif value.isalpha() or value.endswith("%"):
        value = repr(value)
    if name in _HOMES:
        return f"{_HOMES[name]}({name}={value or '...'})"
    return f"{name}={value}" if value else f"`{name}`"


class InputError(ValueError):
    """A fault in the user's data or settings. The message names the cause and the fix.

    Examples:
        >>> try:
        ...     tl.Reading(date_order="ymd")
        ... except tl.InputError as error:
        ...     print(error)
        Reading(date_order=...) must be dmy or mdy...
    """

    def __init__(self, message: str) -> None:
        super().__init__(without_passwords(message))

    def __str__(self) -> str:
        return worded(super().__str__())


def notice(message: str) -> None:
    """Tell the user something that they would want to know, on the `truelift` logger."""
    heard, message = _heard.get(), worded(without_passwords(message))
    if _silent.get():
        return
    if heard is not None:
        if message in heard:
            return
        heard.append(message)
    logger.warning("%s", message)


@contextmanager
def listening(given: Iterable[str] = ()) -> Iterator[list[str]]:
    """Collect the notices of one job, and give each only once. Those `given` already are not given again."""
    outer = _heard.get()
    heard = [] if outer is None else outer
    heard[:] = dict.fromkeys([*heard, *given])
    token = _heard.set(heard)
    try:
        yield heard
    finally:
        _heard.reset(token)


@contextmanager
def silenced() -> Iterator[None]:
    """No notices and no progress, for work that repeats some that has had its say."""
    tokens = _silent.set(True), meter.set(lambda *_: nullcontext(lambda _: None))
    try:
        yield
    finally:
        _silent.reset(tokens[0])
        meter.reset(tokens[1])


def progress(label: str, total: int | None = None) -> AbstractContextManager[Step]:
    """Report long work to whatever shows progress. Call the result with each amount done."""
    return meter.get()(label, total)


def quoted(values: Iterable[object], most: int = 6) -> str:
    """Users' names or values for a message: quoted, escaped and few."""
    shown = [repr(text if len(text := str(value)) < 60 else text[:57] + "...") for value in values]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def counted(count: int, noun: str = "row") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def expect(value: object, kind: type[T], fix: str) -> T:
    """An argument, if it is of the right kind."""
    if not isinstance(value, kind):
        got = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise InputError(f"Expected {kind.__name__}, and got {got}. {fix}")
    return value
