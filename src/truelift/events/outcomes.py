"""The outcomes in each window, and the checks that the events cover them."""

from __future__ import annotations

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.events.clock import DAY
from truelift.events.windows import Did, Windows
from truelift.feedback import InputError, counted, notice
from truelift.spelling import values
from truelift.tables.shards import ROW
from truelift.tables.table import Table

_FEW_BUYERS = 20


def outcomes_of(windows: Windows, did: Did, engagement: str, counts: dict[str, int]) -> pl.DataFrame:
    """The arm and the outcomes of each row whose window has closed."""
    # A till often stamps a redemption just after its order, whereas a click cannot cause an earlier one.
    late = (
        did.engaged & did.converted & (did.first_engaged > did.last_converted) & (engagement != "redemption")
    )
    engaged = did.engaged & windows.closed
    _check_order(pl.DataFrame({"late": late[engaged], "converted": did.converted[engaged]}), engagement)
    counts["rows_exposed"] = int(np.count_nonzero(did.exposed & windows.closed))
    counts["engaged_only_after_converting"] = int(np.count_nonzero(late & windows.closed))
    results = pl.DataFrame({"arm": windows.arm, "engaged": engaged & ~late, "converted": did.converted})
    results = results.cast(pl.Int8).with_columns(revenue=did.revenue * did.converted)
    if windows.follow_up > windows.span:
        followed, later = (
            pl.when(pl.Series(windows.followed)),
            pl.Series(np.bitwise_count(did.later_windows)).cast(pl.Int8),
        )
        if did.later_refunds.any():  # Each takes back its share of a usual purchase.
            later = later - pl.Series(did.later_refunds / did.revenue[did.converted].clip(min=1e-9).mean())
        results = results.with_columns(
            converted_later=followed.then(later),
            revenue_later=followed.then(pl.Series(did.later_revenue)),
        )
        counts["rows_followed_up"] = int(np.count_nonzero(windows.followed))
        notice(
            f"Conversions are followed for {windows.follow_up / DAY:.3g} days from the send. A fit reads "
            "'converted_later' by itself, and plans on what lasts if the effect fades."
        )
    return results.filter(windows.closed)


def _check_order(engaged: pl.DataFrame, kind: str) -> None:
    """Engagements dropped for following the conversion cost nothing in the log, which overstates profit."""
    late, converted = engaged.sum().row(0)
    fix = (
        "If these are redemptions, whose order does not matter, give them as redemption=FILE or "
        "--label redemption=WORD, with --engagement redemption. Otherwise check the tables' clocks and zones."
    )
    if 2 * late > len(engaged):
        raise InputError(
            f"On {late:,} of the {counted(len(engaged))} that engaged, the first {kind} comes after the last "
            f"conversion, so they would count as not engaged. {fix}"
        )
    if 2 * late > converted:
        notice(
            f"On {late:,} of the {counted(converted)} that engaged and converted, the first {kind} comes "
            f"after the last conversion, so they count as not engaged. {fix}"
        )


def check_reach(windows: Windows, did: Did, first_conversion: int) -> None:
    """Refuse an export that starts after some windows had ended. Their rows would look like non-buyers."""
    early = windows.closed & (windows.end <= first_conversion)
    if early.any() and early.sum() * did.converted[windows.closed & ~early].mean() > _FEW_BUYERS:
        raise InputError(
            f"The windows of {counted(int(early.sum()))} ended before the first conversion in the events, so "
            "none of them could have bought. Export the events from the first send on, or leave those sends "
            "out."
        )


def check_none_lost(log: Table, results: pl.DataFrame) -> None:
    """Refuse to measure a log again from events that lack purchases which it has."""

    def buyers(frame: pl.DataFrame) -> Array:
        frame = beside(frame.select(ROW, before=values.yes_or_no(frame["converted"], "Rename it.")), results)
        return np.array(
            frame.select(pl.sum("before"), lost=(pl.col("before") > pl.col("converted")).sum()).row(0)
        )

    before, lost = log.read(["converted"]).total(buyers).tolist()
    if lost > max(_FEW_BUYERS, 0.01 * before):
        raise InputError(
            f"{lost:,} of the {before:,} rows that bought in {log.name} have no conversion in these events. "
            "Export the events from the first send on, and give the same --window."
        )


def beside(frame: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
    """The rows that have results, with them. Both are in the order of `ROW`."""
    first, last = results[ROW].search_sorted(frame[ROW][[0, -1]]) if len(frame) else (0, 0)
    return frame.join(results[first : last + 1], ROW, maintain_order="left")
