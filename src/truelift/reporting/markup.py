"""Templates to HTML. Users' text stays text, and keeps its own direction inside our sentences."""

from __future__ import annotations

import re
from typing import Any

from truelift.display import figure, in_currency, percent, printable
from truelift.reporting import plots

_RIGHT_TO_LEFT = "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]"
_QUOTED = rf"(?<!\w)'[^']*{_RIGHT_TO_LEFT}[^']*'(?!\w)"
_TRAILING = r"(?:[\d_%]| \d+%| \d+(?=\)|$))*"  # Digits and marks that end a name.
_RUN = rf"{_RIGHT_TO_LEFT}(?:[\d_%. -]*{_RIGHT_TO_LEFT})*{_TRAILING}"
_NAME = re.compile(f"{_QUOTED}|{_RUN}")


def _isolated(value: object) -> object:
    """Unicode's isolates stop a right-to-left name from taking the numbers beside it along."""
    if type(value) is not str:
        return value
    return _NAME.sub("\u2068\\g<0>\u2069", printable(value))


def render(template: str, **context: Any) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("truelift.reporting"),
        autoescape=True,
        finalize=_isolated,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"plots": plots, "figure": figure, "percent": percent, "in_currency": in_currency}
    environment.filters["count"] = "{:,}".format
    return environment.get_template(template).render(**context)
