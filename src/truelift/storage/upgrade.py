"""The state of an older file, rewritten as JSON into the present format before any object is built."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def upgraded(state: Any, version: int) -> Any:
    return _rewritten(state, _FROM_FORMAT_1) if version == 1 else state


def _rewritten(value: Any, changes: dict[str, Callable[[dict[str, Any]], dict[str, Any]]]) -> Any:
    """Each object `{tag: fields}` with its tag's change made, from the innermost outward."""
    if isinstance(value, list):
        return [_rewritten(item, changes) for item in value]
    if not isinstance(value, dict) or "array" in value:
        return value
    ((tag, content),) = value.items()
    fields = {name: _rewritten(item, changes) for name, item in dict(content).items()}
    return {tag: changes[tag](fields) if tag in changes else fields}


def _policy(fields: dict[str, Any]) -> dict[str, Any]:
    rule = {
        "valuation": fields["valuation"],
        "ranking": fields["model"]["Model"]["ranking"],
        "cutoff": {"Cutoff": {"shadow_price": fields["price"], "threshold": fields["bar"]}},
    }
    return {"model": fields["model"], "rule": {"Rule": rule}}


# Format 1 raised every outcome, and hashed ids exactly as they were written.
_FROM_FORMAT_1: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "Roles": lambda fields: fields | {"goal": "max"},
    "Column": lambda fields: fields | {"verbatim": True},
    "Layout": lambda fields: fields | {"verbatim": True},
    "Valuation": lambda fields: {name: fields[name] for name in ("offers", "incentive", "budget", "seed")},
    "Policy": _policy,
}
