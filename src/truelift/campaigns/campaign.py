"""A campaign log with its columns' roles, checked as it is declared."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Sequence
from copy import copy
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import polars as pl

from truelift.campaigns import outcomes
from truelift.campaigns.arms import Arms, find_arms
from truelift.campaigns.doses import MOST_LEVELS, Doses
from truelift.campaigns.observing import Observer, Tally, blanks_message, check_people, content_keys, weights
from truelift.campaigns.roles import Roles, words
from truelift.campaigns.units import names_a_unit
from truelift.display import percent
from truelift.economics import PerOffer
from truelift.feedback import InputError, counted, expect, notice, quoted
from truelift.spelling import ages, periods
from truelift.spelling.values import Reading
from truelift.tables.shards import Shards
from truelift.tables.sheets import name_key
from truelift.tables.table import Source, Table, open_table

_MOST_COUNT_ROWS, MAX_COUNTED_PEOPLE = 100_000, 20_000_000
_FOLLOW_UPS = ("converted_later", "revenue_later")  # As `prepare` names them.
_ANY_VISIT = re.compile(r"visit|session|log(ged)? ?in|brows|active|\bsite\b")
_COUNT = re.compile(
    r"n|count|cnt|freq(uency)?|weight|total|size|(n |num |count )?(customers|users|people|rows)"
)


class Campaign:
    """A log of who was sent an offer, who engaged with it and who bought.

    Args:
        log: A path, or a table.
        treatment: The column that says what each row was sent.
        outcome: What the offer is for: yes or no, an amount or a count.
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
            from each offer's label. It is learned when left out, or given as `"learn"`.
        blank_as_zero: Read a blank outcome or engagement as no.
        adjust_for: Columns known before the send, which estimates adjust for but no plan targets on.
            An audience need not have them.
        cluster: The unit that was randomised, such as a store. Its rows share a fold and an error.
        weight: How many people each row stands for.
        goal: `max` to raise the outcome, or `min` to prevent it. With `min`, the margin is the worth of
            preventing one, and every result counts the outcome's absence as a purchase.
        positive: The outcome's label that means yes. Every other label means no.
        as_of: A column or a date. Date features become ages at that time, and so stay valid later.
        outcome_kind: `binary`, `count` or `amount`, where the outcome's values do not make that plain.
        dose: The treatment is an amount, such as the depth of a discount, with 0 for the control. `offers`
            then names the doses that plans may use, and every row is learned from.
        guardrails: Further outcomes to learn and report, such as unsubscribes or returns.
        period: The date or number of the campaign that a row belongs to. Estimates adjust for it, recent
            periods count for more where the effect has drifted, and profit is proven forward in time.
        later: The outcome over a further span after its window, blank where that has not passed yet. By
            default, the column named like the outcome with `_later`, which `prepare` writes.
        reading: Settles what a file leaves ambiguous.

    Raises:
        InputError: If the log cannot be read, or would bias the result. The message names the fix.

    Examples:
        >>> log = pl.DataFrame({"arm": ["coupon", "none"], "bought": [1, 0], "age": [30, 41]})
        >>> tl.Campaign(log, treatment="arm", outcome="bought")
        Campaign(2 rows; offers 'coupon'; control 'none'; 1 feature besides ids)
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
        adjust_for: Sequence[str] = (),
        cluster: str | None = None,
        weight: str | None = None,
        goal: str | None = None,
        positive: object = None,
        as_of: str | dt.date | None = None,
        outcome_kind: str | None = None,
        dose: bool = False,
        guardrails: Sequence[str] = (),
        period: str | None = None,
        later: str | None = None,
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
            propensity=None if isinstance(propensity, str) and propensity == "learn" else propensity,
            blank_as_zero=blank_as_zero,
            adjust_for=_names(adjust_for),
            cluster=cluster,
            weight=weight,
            goal=goal,
            positive=None if positive is None else str(positive),
            as_of=ages.as_of_text(as_of),
            outcome_kind=outcome_kind,
            dose=dose,
            guardrails=list(dict.fromkeys(_names(guardrails))),
            period=period,
            later=later or None,
        )
        self.table = open_table(log, [*roles.columns, *roles.named_features], reading)
        self.table.find([*roles.columns, *roles.named_features, *roles.ignore])
        named = {name_key(name) for name in (*roles.columns, *roles.named_features, *roles.ignore)}
        if later is None and self.table.has(usual := f"{outcome}_later") and name_key(usual) not in named:
            self.roles = roles = replace(roles, later=usual)
        self._observer = Observer(roles, self.table.reading)
        cells, tallied = self._count()
        if cells.is_empty():
            raise InputError(f"{self.table.name} has a header but no rows. Check the export.")
        self.roles = roles = replace(roles, outcome_kind=outcomes.kind_of(tallied, roles))
        self._observer = Observer(roles, self.table.reading)
        continuous = roles.outcome_kind == "amount" or (dose and cells["label"].n_unique() > MOST_LEVELS)
        if cells["rows"].sum() <= _MOST_COUNT_ROWS and not continuous and (whole := self._one_row_a_person()):
            self.table = whole
            cells = self._count().cells
        self.arms = Arms.of_doses(Doses.of(cells, roles)) if dose else find_arms(cells, roles)
        self.cells = self._checked(cells.with_columns(arm=self.arms.numbers(cells["label"])))
        if self.arms.doses and roles.offers:
            self.arms.doses.named(roles.offers)

    @classmethod
    def like(cls, log: Source, roles: Roles, reading: Reading | None = None) -> Campaign:
        """Another log whose columns have the same roles. It need not have those that were left out."""
        table = open_table(log, [*roles.columns, *roles.named_features], reading)
        for flag, names in {
            "--adjust-for": roles.adjust_for,
            "--weight": [roles.weight],
            "--period": [roles.period],
        }.items():
            if lacking := [name for name in names if name and not table.has(name)]:
                raise InputError(
                    f"{table.name} has no column {quoted(lacking)}, which the model's log gave as {flag}. "
                    f"Add it or, if this log needs none, give {flag} ''."
                )
        taken = {name_key(name) for name in roles.columns}

        def present(names: Sequence[str]) -> list[str]:
            return [name for name in names if table.has(name) and name_key(name) not in taken]

        features = None if roles.features is None else present(roles.named_features)
        lists: dict[str, Any] = {"features": features, "ignore": present(roles.ignore)}
        lists["later"] = roles.later if roles.later and table.has(roles.later) else ""
        return cls(table, **asdict(replace(roles, user_features=(), item_features=(), **lists)))

    def __len__(self) -> int:
        return int(self.cells["rows"].sum())

    @property
    def arm_rows(self) -> list[int]:
        """The rows in each arm, the control first."""
        return self.cells.group_by("arm").agg(pl.sum("rows")).sort("arm")["rows"].to_list()

    @property
    def people(self) -> float:
        """How many people the rows stand for."""
        return float(self.cells["people"].sum())

    @property
    def controls_engage(self) -> bool:
        """Whether any did, as when a code leaks, or when the control is an offer too."""
        return not self.cells.filter(arm=0, engaged=1).is_empty()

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
        taken = {name_key(name) for name in (*roles.columns, *roles.ignore, *_FOLLOW_UPS)}
        return self.table.find(name for name in self.table.columns if name_key(name) not in taken)

    def with_roles(self, **changes: Any) -> Campaign:
        """The same log with other features, ids or clusters."""
        other = copy(self)
        other.roles = replace(self.roles, **changes)
        return other

    def without(self, columns: Sequence[str]) -> Campaign:
        """The same campaign, not learning from these columns unless they were named as features."""
        return self.with_roles(ignore=[*self.roles.ignore, *columns]) if self.roles.features is None else self

    def observed(self, columns: Sequence[str], arms: Arms | None = None) -> Shards:
        """The columns, with `ARM`, `ENGAGED` and `BOUGHT`; and `REVENUE`, `GIVEN` and `WEIGHT` if known."""
        observer, arms = self._observer, arms or self.arms
        shards = self.table.read([*columns, *self.roles.columns])
        return shards.map(lambda frame: observer.observe(frame, arms))

    @cached_property
    def keys(self) -> Shards:
        """For each `ROW`, its `CELL` and a `KEY` that does not depend on the order of the rows."""
        columns = [*self.features, *self.roles.identifiers]
        return content_keys(self.observed(columns), columns)

    def parsed(self, also: Sequence[str] = ()) -> Shards | None:
        """`Table.keep` of all the columns that a fit looks at."""
        return self.table.keep([*self.roles.columns, *self.features, *self.unit_names, *also])

    @cached_property
    def periods(self) -> list[str]:
        """Their labels, in order."""
        column, reading = str(self.roles.period), self.table.reading
        found = (
            self.table.read([column])
            .map(lambda f: periods.labels(f[column], reading).unique().to_frame())
            .collect()
        )
        names = found.to_series().unique().sort()
        periods.check_ordered(names, column)
        return list(dict(sorted(zip(periods.order(names), names, strict=True))).values())

    def rows_of(self, labels: Sequence[str]) -> Table:
        """The table's rows in some of its periods. They keep their positions."""
        (column,), reading = self.table.find([str(self.roles.period)]), self.table.reading
        wanted = periods.order(pl.Series(labels)).implode()
        return self.table.changed(
            [column],
            lambda frame: frame.filter(periods.order(periods.labels(frame[column], reading)).is_in(wanted)),
        )

    @property
    def unit_names(self) -> list[str]:
        """The columns that are named like a person or a group."""
        return [name for name in self.table.columns if names_a_unit(name)]

    def _count(self) -> Tally:
        columns = [*self.roles.observations, *filter(None, [self.roles.weight])]
        return self.table.read(columns).gather(self._observer.count, Tally.merged)

    def _counts_in(self, name: str) -> pl.Series | None:
        """A column's whole numbers, if the log has just one row for each combination of all the others."""
        table, roles = self.table, self.roles
        if roles.unit:
            return None
        self._parsed = self.parsed()  # The log is small, and a fit then need not parse it again.
        described = [
            c for c in dict.fromkeys([*self.features, *roles.adjust_for, *roles.identifiers]) if c != name
        ]
        frame = table.read([name, *described, *roles.observations]).collect()
        segments = frame.select(described).n_unique() if described else 1
        if not 1.5 * segments <= len(frame) == frame.select(*described, *roles.observations).n_unique():
            return None
        counts = weights(frame[name], table.reading)
        return counts if (counts % 1 == 0).all() else None

    def _one_row_a_person(self) -> Table | None:
        """A table of counts, written out. Such a row is many people, who belong in different folds."""
        table, weight = self.table, self.roles.weight
        for name in () if weight else self.features:
            if _COUNT.fullmatch(words(name)) and self._counts_in(name) is not None:
                raise InputError(
                    f"{table.name} looks like a table of counts: it has one row for each combination of "
                    f"features and outcomes. If {name!r} counts the people, give --weight {name!r}."
                )
        if not weight or (counts := self._counts_in(weight)) is None:
            return None
        if self.roles.revenue:
            raise InputError(
                f"{table.name} is a table of counts, which cannot show how much orders vary. Give a row for "
                "each person; or give a sale's profit as --margin, and the revenue column to --ignore."
            )
        if (people := int(counts.sum())) > MAX_COUNTED_PEOPLE:
            raise InputError(
                f"{table.name} is a table of counts for {people:,} people, and the limit is "
                f"{MAX_COUNTED_PEOPLE:,}. Give the log with a row for each person."
            )
        notice(f"{table.name} is a table of counts, so it is read as {counted(people)}, one for each person.")
        whole = table.read(table.columns).collect().select(table.columns)
        whole = whole[pl.int_range(len(whole), eager=True).repeat_by(counts.cast(int)).explode().drop_nulls()]
        written = open_table(whole.with_columns(pl.lit(1).alias(*table.find([weight]))), (), table.reading)
        return replace(written, name=table.name, paths=table.paths, given=table.reading)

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
                raise InputError(blanks_message(str(column), blank))
        cells = cells.with_columns(
            engaged=pl.col("engaged").fill_null(0) * (treated | bool(roles.engagement)),
            bought=pl.col("bought").fill_null(0),
        )
        if crossed := count(~treated & (pl.col("engaged") == 1)):
            sent_engaging = count(treated & (pl.col("engaged") == 1)) / count(treated)
            _check_crossover(roles, crossed, crossed / count(~treated), sent_engaging)
        if not count(pl.col("bought") == 1):
            yes = "above zero" if roles.numeric else "yes" if roles.positive is None else repr(roles.positive)
            raise InputError(f"Nobody bought: column {roles.outcome!r} is never {yes}. Check it.")
        check_people(str(roles.weight), float(cells["people"].sum()), int(cells["rows"].sum()))
        cells = cells.with_columns(bought=self._observer.wanted(cells["bought"]))
        return cells.group_by("arm", "engaged", "bought").agg(pl.col("rows", "people").sum())


def declared(campaign: Campaign) -> Campaign:
    return expect(
        campaign, Campaign, "Declare the log's roles first: Campaign(log, treatment=..., outcome=...)."
    )


def _names(names: Sequence[object]) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]


def _check_crossover(roles: Roles, crossed: int, unsent: float, sent: float) -> None:
    """Controls may use the offer. Refuse where their engaging more likely shows a mistake in the roles."""
    found = f"{counted(crossed, 'control row')} engaged ({roles.engagement!r})"
    if not sent or (unsent >= sent and roles.control is None):
        raise InputError(
            f"{found}: {percent(unsent)} of them, and {percent(sent)} of those sent an offer. If the arms "
            "are the wrong way round, or the control got an offer too, name the control with --control. "
            f"Otherwise use --ignore {roles.engagement!r} in place of --engagement."
        )
    if _ANY_VISIT.search(words(str(roles.engagement))):
        raise InputError(
            f"{found}, and by its name that is something people do with no offer. Use --ignore "
            f"{roles.engagement!r} in place of --engagement. If it does record use of the offer, rename it."
        )
    notice(
        f"{found}, as when a code leaks or the control has an offer of its own. Profit and spend are "
        "what a send adds to that."
    )
