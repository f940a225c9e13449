"""A campaign log with its columns' roles, checked as it is declared."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import asdict, replace

import numpy as np
import polars as pl

from truelift.cells import Array
from truelift.data import values
from truelift.data.roles import Arms, Roles, find_arms, too_many_arms
from truelift.data.shards import Shards, pack
from truelift.data.sheets import name_key
from truelift.data.tables import Source, open_table
from truelift.data.values import Reading
from truelift.economics import PerOffer, for_each_offer
from truelift.feedback import InputError, counted, expect, notice, quoted

ARM, ENGAGED, BOUGHT, REVENUE, GIVEN = (
    f"__{name}__" for name in ("arm", "engaged", "bought", "revenue", "given")
)
_MOST_LABELS = 1_000


class Campaign:
    """A log of who was sent an offer, who engaged with it and who bought.

    Args:
        log: A path, or a table.
        treatment: The column that says what each row was sent.
        outcome: Whether the row bought: yes or no.
        engagement: Whether the row took the offer up. Without it, the offer applies itself.
        revenue: The value of the order.
        control: The arm that got no offer, where its label does not make that plain.
        offers: Use only these arms, and the control.
        id: Names the person. It may repeat, and is never a feature.
        user: A user id that the model learns from.
        item: An item id that the model learns from.
        features: The columns to learn from. By default, all that have no other role.
        ignore: Columns to leave out of that default.
        user_features: Features that describe the user, for models with two towers.
        item_features: Features that describe the item.
        propensity: The chance of being sent the offer: a number or a column, or a mapping to those
            from each offer's label. It is learned when left out.
        blank_as_zero: Read a blank outcome or engagement as no.
        reading: Settles what a file leaves ambiguous.
    """

    def __init__(
        self,
        log: Source,
        *,
        treatment: str,
        outcome: str,
        engagement: str | None = None,
        revenue: str | None = None,
        control: object = None,
        offers: Sequence[object] = (),
        id: str | None = None,
        user: str | None = None,
        item: str | None = None,
        features: Sequence[str] | None = None,
        ignore: Sequence[str] = (),
        user_features: Sequence[str] = (),
        item_features: Sequence[str] = (),
        propensity: PerOffer | None = None,
        blank_as_zero: bool = False,
        reading: Reading | None = None,
    ) -> None:
        self.roles = roles = Roles(
            treatment=treatment,
            outcome=outcome,
            engagement=engagement,
            revenue=revenue,
            control=None if control is None else str(control),
            offers=_names(offers),
            id=id,
            user=user,
            item=item,
            features=None if features is None else _names(features),
            ignore=_names(ignore),
            user_features=_names(user_features),
            item_features=_names(item_features),
            propensity=propensity,
            blank_as_zero=blank_as_zero,
        )
        self.table = open_table(log, [*roles.columns, *roles.named_features], reading)
        self.table.find([*roles.columns, *roles.named_features, *roles.ignore])
        self._observer = _Observer(roles, self.table.reading)
        cells = self.table.read(roles.observations).gather(self._observer.count, _add_counts)
        if cells.is_empty():
            raise InputError(f"{self.table.name} has a header but no rows. Check the export.")
        self.arms = find_arms(cells, roles)
        self.cells = self._checked(cells.with_columns(arm=self.arms.numbers(cells["label"])))

    @classmethod
    def like(cls, log: Source, roles: Roles, reading: Reading | None = None) -> Campaign:
        """Another log whose columns have the same roles."""
        return cls(log, reading=reading, **asdict(replace(roles, features=None, ignore=())))

    def __len__(self) -> int:
        return int(self.cells["rows"].sum())

    def __repr__(self) -> str:
        return (
            f"Campaign({counted(len(self))}; offers {quoted(sorted(self.arms.offers))}; "
            f"control {self.arms.control!r}; {counted(len(self.features), 'feature')} besides ids)"
        )

    @property
    def features(self) -> list[str]:
        """The columns that a model may learn from, besides the user and item ids."""
        roles = self.roles
        if roles.features is not None:
            return list(dict.fromkeys(self.table.find(roles.named_features)))
        taken = {name_key(name) for name in (*roles.columns, *roles.ignore)}
        return self.table.find(name for name in self.table.columns if name_key(name) not in taken)

    def without(self, columns: Sequence[str]) -> Campaign:
        """The same campaign, not learning from these columns unless they were named as features."""
        other = copy(self)
        if self.roles.features is None:
            other.roles = replace(self.roles, ignore=[*self.roles.ignore, *columns])
        return other

    def observed(self, columns: Sequence[str], arms: Arms | None = None) -> Shards:
        """The columns, with `ARM`, `ENGAGED`, `BOUGHT`, and `REVENUE` and `GIVEN` where known."""
        observer, arms = self._observer, arms or self.arms
        shards = self.table.read([*columns, *self.roles.columns])
        return shards.map(lambda frame: observer.observe(frame, arms))

    def _checked(self, cells: pl.DataFrame) -> pl.DataFrame:
        """Refuse what would bias the result, and count the rows by arm, engagement and outcome."""
        roles, treated = self.roles, pl.col("arm") > 0
        if others := cells.filter(pl.col("arm").is_null())["rows"].sum():
            notice(f"{counted(int(others))} in arms other than those of --offer were left out.")
        cells = cells.drop_nulls("arm")

        def count(condition: pl.Expr) -> int:
            return int(cells.filter(condition)["rows"].sum())

        blanks = {
            roles.outcome: count(pl.col("bought").is_null()),
            roles.engagement: count(treated & pl.col("engaged").is_null()),
        }
        for column, blank in blanks.items():
            if blank and not roles.blank_as_zero:
                raise InputError(
                    f"Column {column!r} is blank on {counted(blank)}. If a blank means no, add "
                    "--blank-as-zero. Dropping those rows could bias the result."
                )
        if roles.engagement and (crossed := count(~treated & (pl.col("engaged") == 1))):
            raise InputError(
                f"{counted(crossed, 'control row')} engaged ({roles.engagement!r}) with an offer "
                "that they were not sent, so the five strata do not apply. Dropping them would bias "
                f"the result. Use --ignore {roles.engagement} in place of --engagement; if the arms "
                "are the wrong way round, name the right one with --control."
            )
        if not count(pl.col("bought") == 1):
            raise InputError(f"Nobody bought: column {roles.outcome!r} is never yes. Check it.")
        cells = cells.with_columns(
            engaged=pl.col("engaged").fill_null(0) * treated, bought=pl.col("bought").fill_null(0)
        )
        return cells.group_by("arm", "engaged", "bought").agg(pl.col("rows").sum())


def declared(campaign: Campaign) -> Campaign:
    return expect(
        campaign, Campaign, "Declare the log's roles first: Campaign(log, treatment=..., outcome=...)."
    )


def _names(names: Sequence[object]) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]


def _add_counts(first: pl.DataFrame, second: pl.DataFrame) -> pl.DataFrame:
    return pl.concat([first, second]).group_by(pl.exclude("rows")).sum()


class _Observer:
    """Reads the role columns of one frame. It holds no data, so it can be sent to a worker."""

    def __init__(self, roles: Roles, reading: Reading) -> None:
        self.roles, self.reading = roles, reading

    def _answers(self, frame: pl.DataFrame) -> pl.DataFrame:
        roles = self.roles
        fix = (
            "Give a yes-or-no column as --outcome, and an amount of money as --revenue. Remove any row "
            "of totals."
        )
        bought, engaged = values.yes_or_no(frame[roles.outcome], fix), pl.lit(1, pl.Int8)
        if roles.engagement:
            fix = "Give a yes-or-no column as --engagement, or leave that out."
            engaged = pl.lit(values.yes_or_no(frame[roles.engagement], fix))
        return bought.to_frame("bought").with_columns(engaged=engaged)

    def count(self, frame: pl.DataFrame) -> pl.DataFrame:
        answers = self._answers(frame).with_columns(label=frame[self.roles.treatment])
        cells = answers.group_by(pl.all()).agg(rows=pl.len().cast(pl.Int64))
        if len(cells) > _MOST_LABELS:
            too_many_arms(self.roles.treatment)
        return cells.with_columns(label=values.text(cells["label"].alias(self.roles.treatment)))

    def observe(self, frame: pl.DataFrame, arms: Arms) -> pl.DataFrame:
        frame = frame.with_columns(arms.numbers(frame[self.roles.treatment]).alias(ARM))
        frame = frame.drop_nulls(ARM)
        bought, engaged = self._answers(frame).fill_null(0)
        frame = frame.with_columns(bought.alias(BOUGHT), (engaged * (frame[ARM] > 0)).alias(ENGAGED))
        if self.roles.revenue:
            frame = frame.with_columns(self._revenue(frame[self.roles.revenue], bought))
        if self.roles.propensity is not None:
            frame = frame.with_columns(pack(**{GIVEN: self._given(frame, self.roles.propensity, arms)}))
        return frame

    def _revenue(self, column: pl.Series, bought: pl.Series) -> pl.Series:
        revenue = values.numbers(column, self.reading)
        if unknown := revenue.filter(bought == 1).null_count():
            raise InputError(
                f"Column {column.name!r} is blank on {counted(unknown)} that bought. Fill them in."
            )
        if stray := int((revenue.filter(bought == 0) != 0).sum()):
            raise InputError(
                f"Column {column.name!r} shows revenue on {counted(stray)} that did not buy. "
                f"Make it agree with {self.roles.outcome!r}."
            )
        return revenue.fill_null(0).alias(REVENUE)

    def _given(self, frame: pl.DataFrame, propensity: PerOffer, arms: Arms) -> Array:
        """The stated chance of each arm, the control first."""
        chances = np.empty((len(frame), len(arms.offers)))
        for a, chance in enumerate(for_each_offer(propensity, arms.offers, "--propensity")):
            named = isinstance(chance, str)
            chances[:, a] = values.numbers(frame[str(chance)], self.reading) if named else chance
        left = 1 - chances.sum(axis=1)
        if not ((chances >= 0).all() and (left >= -1e-3).all()):
            raise InputError(
                f"--propensity {propensity} must give every row a chance from 0 to 1, and with "
                "several offers they must add up to at most 1. Correct it, or leave it out."
            )
        return np.column_stack([left.clip(min=0), chances])
