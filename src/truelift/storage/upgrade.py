"""The state of a format 1 file, rewritten as JSON into the present format before any object is built."""

from __future__ import annotations

import re
from typing import Any, TypeAlias

Json: TypeAlias = Any

_RENAMED = {"Stack": "stages", "Encoded": "feature_network"}  # The other tags only change their case.


def from_format_1(value: Json) -> Json:
    """Each record `{tag: fields}`, from the innermost outward."""
    if isinstance(value, list):
        return [from_format_1(item) for item in value]
    if not isinstance(value, dict) or "array" in value:
        return value
    ((old_tag, content),) = value.items()
    tag = _RENAMED.get(old_tag, re.sub(r"(?<=.)(?=[A-Z])", "_", old_tag).lower())
    return {tag: _fields(tag, {name: from_format_1(item) for name, item in dict(content).items()})}


def _fields(tag: str, fields: dict[str, Json]) -> dict[str, Json]:
    match tag:
        case "roles":  # Every outcome was one to raise.
            fields["goal"] = "max"
        case "column" | "layout":  # Ids were hashed exactly as they were written.
            fields["verbatim"] = True
        case "stages":
            fields["id_scale"], fields["pilot_scale"], fields["result_scale"] = fields.pop("scales")
        case "order_values":
            fields["stages"] = fields.pop("stack")
        case "valuation":
            kept = {name: fields[name] for name in ("incentive", "budget", "seed")}
            return kept | {"menu": {"menu": {"offers": fields["offers"]}}}
        case "policy":
            cutoff = {"cutoff": {"shadow_price": fields["price"], "threshold": fields["bar"]}}
            rule = {"valuation": fields["valuation"], "ranking": fields["model"]["model"]["ranking"]}
            return {"model": fields["model"], "rule": {"rule": rule | {"cutoff": cutoff}}}
    return fields
