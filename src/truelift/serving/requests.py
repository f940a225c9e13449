"""What a request may hold: its limits, its checks, and the OpenAPI schema that states them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import polars as pl

import truelift
from truelift.campaigns.roles import Roles
from truelift.feedback import InputError
from truelift.serving.weighing import Weighing
from truelift.spelling import values
from truelift.spelling.values import Reading
from truelift.tables.sheets import name_key

BODY_BYTES, BATCH_ROWS, FIELD_LENGTH, ID_LENGTH = 2**20, 1_000, 1_000, 200


def request_id_of(body: object) -> str:
    given = field_of(body, "request_id", str | int, "text")
    if isinstance(given, bool) or not (0 < len(text := str(given)) <= ID_LENGTH and text.isprintable()):
        raise InputError(
            f"'request_id' must be 1 to {ID_LENGTH} printable characters, different for each request."
        )
    return text


def field_of(body: object, name: str, kind: Any, described: str, default: object = ...) -> Any:
    if not isinstance(body, dict):
        raise InputError("A request must be a JSON object. See /openapi.json.")
    if body.get(name) is None and default is not ...:
        return default
    if not isinstance(body.get(name), kind):
        raise InputError(f"The request needs {name!r}, as {described}.")
    return body[name]


def list_of(body: object, name: str) -> list[Any]:
    if not 0 < len(items := field_of(body, name, list, "a list")) <= BATCH_ROWS:
        raise InputError(f"{name!r} must have 1 to {BATCH_ROWS:,} entries, and has {len(items):,}. Split it.")
    return items


def checked(row: object, needed: frozenset[str]) -> Mapping[str, object]:
    """A row whose cells are plain values. Fields that nothing reads may hold anything."""
    if not isinstance(row, dict):
        raise InputError("A row must be a JSON object, with a field for each column.")
    for name, cell in row.items():
        kind = type(cell)
        if (len(cell) > FIELD_LENGTH if kind is str else kind is dict or kind is list) and name_key(
            name
        ) in needed:
            raise InputError(
                f"Field {name!r} must be a number, true, false, null, or text of up to {FIELD_LENGTH:,} "
                "characters."
            )
    return row


def check_outcome(outcome: Mapping[str, object], roles: Roles) -> None:
    """Refuse a report that a fit could not read."""
    for name, cell in outcome.items():
        if cell in (0, 1, None) or (name == roles.outcome and roles.positive):
            continue
        column, binary = (
            pl.Series(name, [str(cell)]),
            name == roles.engagement or (name == roles.outcome and not roles.numeric),
        )
        if binary:
            values.yes_or_no(column, "Give true or false.")
        else:
            values.numbers(column, Reading(decimal="."), "Give a number.")


def for_a_client(error: InputError) -> str:
    """Its message, without advice on the flags for files, which a client cannot give."""
    sentences = re.split(r"(?<=\.) (?=[A-Z])", error.args[0].replace("Give None", "Give null"))
    kept = [text for text in sentences[1:] if not re.search("--(ignore|decimal|date-order)", text)]
    return " ".join([sentences[0], *kept])


def openapi(weighing: Weighing, *, with_token: bool) -> dict[str, Any]:
    """With the row's fields from the model's columns."""
    layout, valuation = weighing.policy.model.layout, weighing.valuation
    text = {"type": ["string", "number", "null"], "maxLength": FIELD_LENGTH}
    fields: dict[str, Any] = dict.fromkeys([*layout.inputs, *valuation.columns], text)
    for column in layout.encoder.binned:
        by_kind = {
            "number": {
                "type": ["number", "boolean", "string", "null"],
                "description": "A number. Null is a blank.",
            },
            "label": text
            | {"type": ["string", "number", "boolean", "null"], "examples": list(column.levels or ())[:20]},
        }
        fields[column.name] = by_kind.get(
            column.kind, {"type": ["string", "null"], "description": "A date, as 2026-03-31."}
        )
    fields |= {name: {"type": "number", "minimum": 0} for name in valuation.incentive.columns}
    fields |= {
        name: {"type": ["boolean", "integer", "string", "null"]}
        for name in (*valuation.budget.exclude, *valuation.budget.eligible.values())
    }

    def record(properties: dict[str, Any], *optional: str) -> dict[str, Any]:
        return {
            "type": "object",
            "properties": properties,
            "required": [n for n in properties if n not in optional],
        }

    def listed(items: dict[str, Any]) -> dict[str, Any]:
        return {"type": "array", "items": items, "minItems": 1, "maxItems": BATCH_ROWS}

    def operation(summary: str, answer: dict[str, Any], body: dict[str, Any] | None = None) -> dict[str, Any]:
        def content(schema: dict[str, Any]) -> dict[str, Any]:
            return {"content": {"application/json": {"schema": schema}}}

        refusal = content(record({"error": {"type": "string"}, "send": {"const": False}}))
        responses = {
            "200": {"description": summary, **content(answer)},
            "default": {"description": "Send nothing", **refusal},
        }
        return {"summary": summary, "responses": responses} | (
            {"requestBody": {"required": True, **content(body)}} if body else {}
        )

    number, request_id = {"type": "number"}, {"type": "string", "minLength": 1, "maxLength": ID_LENGTH}
    optional = [name for name in fields if name not in (*layout.encoder.inputs, *valuation.columns)]
    row, part = {"$ref": "#/components/schemas/Row"}, record(fields, *fields)
    request = record({"request_id": request_id, "row": row})
    decision = record(
        {
            "send": {"type": "boolean"},
            "offer": {"enum": [*valuation.offers, None]},
            "propensity": number,
            "profit": number,
            "spend": number,
        }
    )
    ranking = record(
        {
            "request_id": request_id,
            "row": part,
            "items": listed(part),
            "slots": {"type": "integer", "minimum": 1},
        },
        "slots",
    )
    report = record(
        {
            "request_id": request_id,
            "slot": {"type": "integer"},
            "spend": number,
            "outcome": {"type": "object"},
        },
        "slot",
        "spend",
        "outcome",
    )
    done = {"type": "object"}
    paths = {
        "/decide": {"post": operation("The decision for one row", decision, request)},
        "/batch": {
            "post": operation(
                "Several decisions",
                record({"decisions": listed(decision)}),
                record({"requests": listed(request)}),
            )
        },
        "/outcomes": {"post": operation("Report what came of a decision", done, report)},
        "/budget": {
            "get": operation("The totals so far", record({"sends": number, "spend": number, "limits": done}))
        },
        "/reload": {"post": operation("Read the policy file again", done)},
        "/health": {"get": operation("Whether the ledger can be reached", done) | {"security": []}},
    }
    if layout.roles.item:
        paths["/rank"] = {
            "post": operation("The best items, in order", record({"decisions": listed(decision)}), ranking)
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "truelift", "version": truelift.__version__},
        "paths": paths,
        "components": {
            "schemas": {"Row": record(fields, *optional)},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}] if with_token else [],
    }
