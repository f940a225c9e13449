"""A ledger's decisions, as a log for `fit` and as a plan for `readout`."""

from __future__ import annotations

import json
from typing import Any

import polars as pl

from truelift.feedback import InputError, counted, notice
from truelift.files import PathLike, refuse_overwrite, together
from truelift.serving.ledger import Entry, Ledger
from truelift.tables.shards import LocalShards
from truelift.tables.writing import write_table

_LOG, _PLAN = "log ", "plan "


def export(ledger: PathLike, log: PathLike, plan: PathLike | None = None) -> None:
    """Write out what a service decided, as of one moment. It may go on running.

    Args:
        ledger: The service's file, or its database's URL.
        log: Gets each decision's ids, features, arm and propensities, and any outcomes that were reported.
        plan: Gets the decisions as `plan` would write them, for `readout`.

    Returns:
        None, once both are written.

    Examples:
        >>> try:
        ...     tl.export("typo.ledger", "live.csv", "live-plan.csv")
        ... except tl.InputError as error:
        ...     print(error)
        There is no ledger typo.ledger. Check the path.
    """
    source = Ledger(str(ledger), create=False)
    refuse_overwrite([log, plan], [source.file])

    def read(state: dict[str, Any]) -> tuple[LocalShards, int]:
        frames = (_frame(some, state["about"]) for some in source.entries())
        return LocalShards(lambda: (frame for frame in frames if len(frame))).keep("Reading"), state[
            "decisions"
        ]

    try:
        rows, decisions = source.read(read)
    finally:
        source.close()
    heads = [frame.clear() for frame in rows]
    if not heads:
        raise InputError(f"{source.name} has no decisions, or none whose rows are still kept.")
    if forgotten := decisions - rows.total(len):
        notice(
            f"{counted(forgotten, 'decision')} are older than --keep, so their rows are gone and are left "
            "out."
        )
    blank = pl.concat(heads, how="diagonal_relaxed")
    rows = rows.map(lambda frame: pl.concat([blank, frame], how="diagonal_relaxed"))

    def part(prefix: str) -> LocalShards:
        return rows.map(
            lambda frame: frame.select(pl.selectors.starts_with(prefix)).rename(
                lambda name: name.removeprefix(prefix)
            )
        )

    with together():
        write_table(part(_LOG), log)
        if plan:
            write_table(part(_PLAN), plan)


def _frame(entries: list[Entry], about: dict[str, Any]) -> pl.DataFrame:
    """The columns of both tables, each under its prefix."""
    rows, offers = [], about["offers"]
    for entry in (entry for entry in entries if entry.details):
        answer, details = json.loads(entry.answer), json.loads(str(entry.details))
        chances = (
            {f"propensity_{offer}": answer["propensities"][offer] for offer in offers}
            if len(offers) > 1
            else {"propensity": answer["propensity"]}
        )
        shared = {"request_id": entry.request_id + (f" {entry.slot}" if entry.slot else "")}
        shared |= {name: details["row"].get(name) for name in about["ids"]} | chances
        paid = dict.fromkeys(about["paid_means"], 1) if entry.settled and entry.spend > entry.certain else {}
        outcome = paid | json.loads(entry.outcome or "{}")
        log = shared | details["row"] | {about["treatment"]: answer["offer"] or about["control"] or None}
        log |= {name: outcome.get(name) for name in about["outcomes"] if name in outcome}
        plan = (
            shared
            | details["figures"]
            | {name: answer[name] for name in ("profit", "spend", "send", "offer")}
        )
        rows.append(
            {_LOG + name: cell for name, cell in log.items()}
            | {_PLAN + name: cell for name, cell in plan.items()}
        )
    names = dict.fromkeys(name for row in rows for name in row)
    return pl.DataFrame([_column(name, [row.get(name) for row in rows]) for name in names])


def _column(name: str, cells: list[Any]) -> pl.Series:
    """Clients may spell one column in several ways, which text keeps."""
    kinds = set(map(type, cells)) - {type(None)}
    if kinds == {int, float}:
        return pl.Series(name, cells, pl.Float64, strict=False)
    if len(kinds) > 1 or (kinds == {int} and max(abs(cell or 0) for cell in cells) >= 2**63):
        return pl.Series(name, [None if cell is None else str(cell) for cell in cells])
    return pl.Series(name, cells)
