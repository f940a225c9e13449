"""A treatment that is an amount, such as the depth of a discount.

The response is learned at a few knots and is straight between them. Each knot has a band of the doses near
it, which counts as an arm wherever arms are compared. So thirty doses are checked, and cost, as six offers.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.roles import Roles, words
from truelift.feedback import InputError, counted, quoted
from truelift.spelling import values
from truelift.spelling.values import Reading

MOST_KNOTS, MOST_LEVELS = 6, 32
_DIGITS = 4  # Doses that agree this far are one, which keeps the tally of a continuous dose small.
_LEAST_ROWS = 10  # Of a dose, for it to be a knot of its own.
_NO_DOSE = ("none", "control", "holdout", "no offer", "no discount", "no coupon")
_IN_PERCENT = re.compile(r"\b(pct|percent(age)?|perc)\b")


def read_doses(column: pl.Series, reading: Reading, control: str | None) -> pl.Series:
    """Each row's dose. A label for the control, such as `none`, is zero."""
    if not column.dtype.is_numeric():
        named = [control.strip().lower()] if control and not re.search(r"\d", control) else []
        column = values.text(column)
        column = column.set(column.str.to_lowercase().is_in([*_NO_DOSE, *named]).fill_null(False), "0")
    doses = values.numbers(column, reading, "With --dose it must hold amounts, with 0 for the control.")
    doses = doses.fill_null(0) if control == "" else doses
    if doses.has_nulls():
        raise InputError(
            f"Column {column.name!r} is blank on {counted(doses.null_count())}. Fill in their dose or, if a "
            "blank means that nothing was sent, add --control ''."
        )
    if (doses < 0).any():
        raise InputError(f"Column {column.name!r} has negative doses. Give each offer's size, from 0 upward.")
    return doses.round_sig_figs(_DIGITS)


@dataclass(frozen=True)
class Doses:
    """The doses of a log.

    Attributes:
        knots: The control's dose, and then each knot, rising from the least dose tested to the greatest.
        cuts: Where each arm's band of doses ends, and the next begins.
        levels: What a plan chooses from by default: the doses tested, or round ones among them.
        unit: `share` where they were written as `10%`, `percent` where 10 means that, or else `money`.
        control: The label that the user gave for the control.
    """

    knots: list[float]
    cuts: list[float]
    levels: list[float]
    unit: str
    control: str | None = None

    @classmethod
    def of(cls, tally: pl.DataFrame, roles: Roles) -> Doses:
        """From the `rows` of each dose, which is the `label`, and whether it was written as a `share`."""
        doses, rows = (c.to_numpy() for c in tally.group_by("label").agg(pl.sum("rows")).sort("label"))
        shares = tally.filter(pl.col("label") > 0)["share"]
        if shares.any() and not shares.all():
            raise InputError(f"Column {roles.treatment!r} mixes percentages with amounts. Write all alike.")
        in_percent = "%" in roles.treatment or _IN_PERCENT.search(words(roles.treatment))
        unit = "share" if shares.any() else "percent" if in_percent and doses[-1] > 1 else "money"
        _check_levels(doses, rows, unit, roles)
        baseline, doses, rows = float(doses[0]), doses[1:], rows[1:]
        knots, last_in_band = _knots(doses, rows)
        cuts = [(baseline + doses[0]) / 2, *(doses[last_in_band] + doses[last_in_band + 1]) / 2]
        levels = doses if len(doses) <= MOST_LEVELS else _round_levels(doses[0], doses[-1])
        return cls([baseline, *knots.tolist()], list(map(float, cuts)), levels.tolist(), unit, roles.control)

    @property
    def exact(self) -> bool:
        """Whether every dose tested is a knot."""
        return self.levels == self.knots[1:]

    def label(self, dose: float) -> str:
        return _label(dose, self.unit)

    def read(self, column: pl.Series, reading: Reading) -> Array:
        """The doses of a log, or of a list of sends, which must be within the tested range."""
        doses = read_doses(column, reading, self.control).to_numpy()
        self._refuse_untested(doses[doses != self.knots[0]], f"Column {column.name!r}", slack=0.02)
        return doses

    def named(self, labels: Sequence[str]) -> list[float]:
        """The doses that the user allows, in order. The control is always allowed."""
        given = read_doses(pl.Series("--offer", labels), Reading(decimal="."), self.control).to_numpy()
        signed = np.array(["%" in label for label in labels])
        if self.unit == "percent":
            given = np.where(signed, 100 * given, given).round(10)
        if not len(doses := np.unique(given[given != self.knots[0]])):
            raise InputError("--offer names only the control. Name a dose.")
        self._refuse_untested(doses, "--offer", slack=0.0)
        return doses.tolist()

    def _refuse_untested(self, doses: Array, source: str, slack: float) -> None:
        least, most = self.knots[1], self.knots[-1]
        margin = (slack + 0.005 * (not self.exact)) * (most - least)  # A continuous dose stops just short.
        if len(outside := np.unique(doses[(doses < least - margin) | (doses > most + margin)])):
            raise InputError(
                f"{source} has the dose {quoted(map(self.label, outside), 3)}, outside the tested range of "
                f"{self.label(least)} to {self.label(most)}. Keep within it, or test that dose first."
            )

    def arms(self, doses: Array) -> Array:
        return np.searchsorted(self.cuts, doses)

    def positions(self, doses: Array | Sequence[float]) -> Array:
        """Where each dose lies among the knots: 2.5 is halfway from the second to the third."""
        among_offers = np.interp(doses, self.knots[1:], np.arange(1, len(self.knots)))
        return among_offers * np.not_equal(doses, self.knots[0])


def _label(dose: float, unit: str) -> str:
    return f"{100 * dose:.10g}%" if unit == "share" else f"{dose:.10g}"


def _check_levels(doses: Array, rows: Array, unit: str, roles: Roles) -> None:
    """The least dose is the control. It must be zero, unless the user names it as the baseline."""
    column, least = roles.treatment, _label(doses[0], unit)
    if len(doses) < 3:
        raise InputError(
            f"Column {column!r} holds only {quoted(_label(dose, unit) for dose in doses)}, and a response to "
            "depth needs a control and two doses or more. For one offer, leave out --dose and give its "
            "--cost."
        )
    named = 0.0
    if roles.control:
        named = read_doses(pl.Series("--control", [roles.control]), Reading(decimal="."), roles.control)[0]
    if named != doses[0]:
        way_on = f"If everyone got an offer, make the least one the baseline with --control {least}."
        raise InputError(
            f"The control must be the least dose in column {column!r}, which is {least}. "
            + (way_on if rows[0] >= _LEAST_ROWS else "The log needs rows with a dose of 0.")
        )


def _knots(doses: Array, rows: Array) -> tuple[Array, Array]:
    """Knots at even quantiles, and the place of the last dose in each band but the highest."""
    if len(doses) <= MOST_KNOTS and rows.min() >= _LEAST_ROWS:
        return doses, np.arange(len(doses) - 1)
    count = int(np.clip(rows.sum() // (10 * _LEAST_ROWS), 2, MOST_KNOTS))
    below = rows.cumsum() / rows.sum()
    places = np.unique(np.r_[below.searchsorted(np.arange(count - 1) / (count - 1)), len(doses) - 1])
    even = below.searchsorted(np.arange(1, len(places)) / len(places) - 1e-9)
    return doses[places], even.clip(places[:-1], places[1:] - 1)


def _round_levels(least: float, most: float) -> Array:
    """Ten to twenty-five round doses within the range."""
    power = 10.0 ** np.floor(np.log10((most - least) / 25))
    step = next(power * factor for factor in (1, 2, 5, 10) if (most - least) / (power * factor) <= 25)
    slack = 0.005 * (most - least)
    first, last = max(1, np.ceil((least - slack) / step)), np.floor((most + slack) / step)
    return (step * np.arange(first, last + 1)).round(10)
