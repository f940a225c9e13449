"""A log made from events, with what became of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from truelift.campaigns.arms import Arms
from truelift.display import Block, Shown, percent
from truelift.feedback import counted
from truelift.files import PathLike, refuse_overwrite
from truelift.tables.shards import LocalShards
from truelift.tables.writing import write_table

# The ad paper's observable groups: by `engaged` and `bought` if sent the offer, and by `bought` if not.
_SENT_GROUPS = {"A": (0, 0), "B": (0, 1), "C": (1, 0), "D+E": (1, 1)}
_CONTROL_GROUPS = {"B+E": 1, "A+C+D": 0}


@dataclass(frozen=True, repr=False)
class Prepared(Shown):
    """A log with the assignment's columns, `engaged`, `converted` and, with values, `revenue`.

    Where the events run well past the window it also has `converted_later` and `revenue_later`, by which a
    fit sees whether purchases were only brought forward.

    Attributes:
        rows: The log, as a stream.
        counts: What became of the assignments and the events.
        groups: For each offer, the rows in each of the ad paper's observable groups.
        kind: Turns `frame` into the caller's kind of table, as `log` does.
        inputs: The files that were read, which `save` will not overwrite.

    Examples:
        >>> sends = pl.DataFrame({"id": [1, 2], "arm": ["ad", "none"], "at": "2026-03-01"})
        >>> events = pl.DataFrame({"id": 1, "at": ["2026-03-02", "2026-03-09"], "what": "order"})
        >>> roles = dict(id="id", treatment="arm", assigned_at="at", time="at", event="what")
        >>> tl.prepare(sends, events, window="7d", **roles).groups
        {'ad': {'A': 0, 'B': 1, 'C': 0, 'D+E': 0, 'B+E': 0, 'A+C+D': 1}}
    """

    rows: LocalShards
    counts: dict[str, int]
    groups: dict[str, dict[str, int]]
    kind: Callable[..., Any]
    inputs: list[Path]

    def __len__(self) -> int:
        return (
            self.counts["assignments"]
            - self.counts["repeated_assignments"]
            - self.counts["windows_still_open"]
        )

    @cached_property
    def frame(self) -> pl.DataFrame:
        """The log, as a polars table."""
        return self.rows.collect()

    @property
    def log(self) -> Any:
        """As the caller's kind of table."""
        return self.kind(self.frame, False)

    def save(self, path: PathLike) -> None:
        """Write the log, in the format that the extension of `path` names."""
        refuse_overwrite([path], self.inputs)
        write_table(self.rows, path)

    def free_rider_share(self, offer: str) -> float | None:
        """`E / (D + E)` from the arms' rates, which holds for a random split of any sizes."""
        n = self.groups[offer]
        sent, unsent = n["A"] + n["B"] + n["C"] + n["D+E"], n["B+E"] + n["A+C+D"]
        share = (n["B+E"] / unsent - n["B"] / sent) / (n["D+E"] / sent) if n["D+E"] and unsent else -1
        return share if 0 <= share <= 1 else None

    def to_dict(self) -> dict[str, Any]:
        groups = {o: n | {"free_rider_share": self.free_rider_share(o)} for o, n in self.groups.items()}
        return {"rows": len(self), "counts": self.counts, "groups": groups}

    def blocks(self) -> list[Block]:
        rows = []
        for offer, sizes in self.groups.items():
            share = self.free_rider_share(offer)
            rows.append(
                (offer, *(f"{n:,}" for n in sizes.values()), "n/a" if share is None else percent(share))
            )
        key = (
            "Sent: A did nothing, B only converted, C only engaged, D+E did both. Not sent: B+E converted.",
            "The last column presumes a random split; `truelift strata` adjusts it and gives an interval.",
        )
        counts = [(fate.replace("_", " "), f"{n:,}") for fate, n in self.counts.items()]
        return [
            Block(f"A log of {counted(len(self))}", rows=counts),
            Block("Observable groups", ("offer", *_SENT_GROUPS, *_CONTROL_GROUPS, "E/(D+E)"), rows, key),
        ]


def observable_groups(results: pl.DataFrame, arms: Arms, counts: dict[str, int]) -> dict[str, dict[str, int]]:
    cells = results.group_by("arm", "engaged", bought="converted").agg(rows=pl.len())

    def count(**conditions: int) -> int:
        return int(cells.filter(**conditions)["rows"].sum())

    counts["controls_who_engaged"] = count(arm=0, engaged=1)
    groups = {}
    for arm, label in enumerate(arms.offers, 1):
        groups[label] = {name: count(arm=arm, engaged=e, bought=b) for name, (e, b) in _SENT_GROUPS.items()}
        groups[label] |= {name: count(arm=0, bought=bought) for name, bought in _CONTROL_GROUPS.items()}
    return dict(sorted(groups.items()))
