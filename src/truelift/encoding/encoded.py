"""A log, read and encoded once, for both fitting and judging."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns import sampling
from truelift.campaigns.campaign import Campaign
from truelift.campaigns.observing import AMOUNT, ARM, BOUGHT, ENGAGED, KEY, PERIOD_LABEL, POSITION
from truelift.encoding.assignment import is_code, may_be_code
from truelift.encoding.binning import learn_column, learn_labels
from truelift.encoding.features import RARE_LABEL, Binned, Encoder, Features
from truelift.encoding.layout import Layout
from truelift.encoding.periods import Periods
from truelift.encoding.rows import CLUSTER, Rows, content_hash, first_named, has_repeats, identity
from truelift.encoding.survey import crowds_among_copies, with_ids, with_units
from truelift.feedback import InputError, notice, quoted
from truelift.spelling import ages
from truelift.spelling.values import Reading
from truelift.tables.shards import ROW, LocalShards, Shards, batch_rows, pack, slices, unpack
from truelift.tables.sheets import name_key

_CHECKED_ROWS, _NEARLY_ALL = 250_000, 0.9


@dataclass(frozen=True)
class EncodedLog:
    """A campaign under a layout.

    Attributes:
        shards: Every row, in the columns that `Rows.of` reads.
        frame: The rows to fit on, in an order that does not depend on the file's: all of them, or of a
            large log a weighted sample. It also has the raw columns of `spare`.
        spare: The columns that have no role, and that were neither used nor left out by the user.
        clustered: Whether any rows share an error.
        codes: Numeric features whose values, like branch numbers, each had a send rate of their own.
    """

    campaign: Campaign
    layout: Layout
    shards: Shards
    frame: pl.DataFrame
    spare: list[str]
    clustered: bool
    codes: Sequence[str] = ()

    @classmethod
    def of(
        cls, campaign: Campaign, layout: Layout, carry: Sequence[str] = (), *, surveyed: bool = False
    ) -> EncodedLog:
        """`carry` names raw columns that later steps need. `surveyed` says that it gave the layout."""
        layout, roles, reading = layout.at(campaign.roles.as_of), campaign.roles, campaign.table.reading
        campaign.table.find(carry)
        used = {name_key(name) for name in (*layout.inputs, *roles.named_features, *carry)}
        spare = [name for name in campaign.features if name_key(name) not in used]
        spare += [
            name for name in ages.as_of_columns(roles.as_of) if name not in (*roles.adjust_for, roles.period)
        ]
        hints = [] if surveyed else campaign.unit_names
        looked_at = [*spare, *hints, *filter(None, [roles.id, roles.user, roles.cluster, layout.roles.id])]
        searched = layout.encoder.binned if roles.propensity is None else []

        def encode(likely_codes: list[str]) -> Shards:
            raw = [*carry, *likely_codes, *roles.adjust_for, *looked_at]
            observed = sampling.marked(
                campaign, [*layout.inputs, *raw], layout.seed, layout.arms_in(campaign)
            )
            encoded = observed.map(lambda frame: layout.encode(frame, reading, raw))
            return encoded.keep("Encoding", sparing=sampling.is_large(campaign) or bool(likely_codes))

        def assemble(encoded: Shards, codes: list[str]) -> EncodedLog:
            needed = {*carry, *roles.adjust_for, *codes}
            idle = set(layout.encoder.names) - needed - set(looked_at)
            shards = layout.folded(encoded.map(lambda frame: frame.drop(idle, strict=False)))
            frame, unused = _in_hash_order(shards.map(sampling.thinned).collect()), spare
            if not surveyed:
                clusters = _Clusters.of(campaign, layout, frame, [*hints, *spare])
                shards, frame = shards.map(clusters), clusters(frame)
                unused = [name for name in spare if name != clusters.column]
            if isinstance(shards, LocalShards) and not sampling.is_large(campaign):
                shards = LocalShards(lambda: slices(frame))  # It has every row, so one copy serves both.
            dropped = {*looked_at, sampling.CHANCE} - needed
            shards = shards.map(lambda part: part.drop(dropped, strict=False))
            clustered = bool(layout.roles.unit) or has_repeats(unpack(frame, CLUSTER))
            return cls(campaign, layout, shards, frame, unused, clustered, codes)

        # Only the encoded rows show a code, whose raw values are then needed. A fit keeps the likely ones.
        likely = [column.name for column in searched if surveyed and may_be_code(column)]
        log = assemble(encoded := encode(likely), [])
        rows = log.sample.rows
        codes = [c.name for c, bins in zip(searched, rows.x.bins.T, strict=False) if is_code(c, bins, rows)]
        if not codes:
            return log
        notice(f"Each value of {quoted(codes)} had a send rate of its own, and estimates adjust for that.")
        return assemble(encoded if set(codes) <= set(likely) else encode(codes), codes)

    @property
    def reading(self) -> Reading:
        return self.campaign.table.reading

    @cached_property
    def rows(self) -> Rows:
        return Rows.of(self.frame)

    @cached_property
    def periods(self) -> Periods:
        return Periods.of(self.frame, self.rows, self.layout.arms, self.campaign.roles.period)

    @cached_property
    def sample(self) -> EncodedLog:
        """With few enough rows in `frame` to test every column quickly. They are in the order of a hash."""
        if len(self.frame) <= _CHECKED_ROWS:
            return self
        return replace(self, frame=self.frame.head(_CHECKED_ROWS))

    @cached_property
    def as_events(self) -> EncodedLog:
        """For the checks. Where nearly every amount is above zero, buying is being above their median."""
        if AMOUNT not in self.frame.columns or self.rows.bought.mean() < _NEARLY_ALL:
            return self
        amount = self.frame[AMOUNT]
        high = amount > amount.median() if amount.median() != amount.max() else amount == amount.max()
        return replace(self, frame=self.frame.with_columns(high.cast(pl.Int8).alias(BOUGHT)))

    def binned(self, names: Sequence[str]) -> list[Binned]:
        """Raw columns of `frame` with their bins, leaving out any that could not be a feature."""
        learned = []
        for name in names:
            with suppress(InputError):
                learned.append(learn_column(self.frame[name], self.reading))
        return learned

    @cached_property
    def covariates(self) -> Encoder:
        """The columns of `adjust_for`, the `codes` and the period. Each log has its own waves or sites.

        A number or a date whose values recur may be a code, so it is also taken as a label.
        """
        columns = []
        for name in sorted({*self.campaign.roles.adjust_for, *self.codes}):
            raw = self.frame[name]
            column = learn_column(raw, self.reading)[0]
            if name not in self.codes:
                columns.append(column)
            if column.kind != "label" and 4 < raw.n_unique() <= len(raw) / RARE_LABEL:
                columns.append(learn_labels(raw)[0])
        if self.campaign.roles.period:
            columns.append(learn_labels(self.frame[PERIOD_LABEL])[0])
        varying = [column for column in columns if column.varies]
        return Encoder(with_ids(varying, lambda _: LocalShards.of(self.frame), self.reading))

    @cached_property
    def adjusted_layout(self) -> Layout:
        """The layout with all that estimates adjust for: the covariates, then the features."""
        encoder = self.layout.encoder
        return replace(self.layout, encoder=Encoder([*self.covariates.columns, *encoder.columns]))

    @cached_property
    def adjusted_rows(self) -> Rows:
        """`rows`, in the columns of `adjusted_layout`."""
        return with_covariates(self.frame, self.covariates, self.reading)


def _in_hash_order(frame: pl.DataFrame) -> pl.DataFrame:
    keys = unpack(frame, KEY)
    if has_repeats(keys):
        return frame.sort(
            name for name in (KEY, ARM, ENGAGED, BOUGHT, AMOUNT, POSITION) if name in frame.columns
        )
    order = pl.Series(keys.argsort(), dtype=pl.UInt32)
    return pl.DataFrame([column.rechunk().gather(order) for column in frame])


def _in_input_order(frame: pl.DataFrame) -> Shards:
    places = pl.Series(unpack(frame, ROW).argsort(), dtype=pl.UInt32)
    size = batch_rows(frame.width)
    return LocalShards(lambda: (frame[places[at : at + size]] for at in range(0, len(frame), size)))


def with_covariates(frame: pl.DataFrame, covariates: Encoder, reading: Reading) -> Rows:
    rows = Rows.of(frame)
    return replace(rows, x=rows.x.after(covariates.encode(frame, reading))) if covariates.columns else rows


@dataclass(frozen=True)
class _Clusters:
    """The units of a log that the model was not fitted on. They set its errors, but never its folds."""

    column: str | None
    crowds: Array | None

    @classmethod
    def of(cls, campaign: Campaign, layout: Layout, frame: pl.DataFrame, columns: list[str]) -> _Clusters:
        ours, theirs = layout.roles, campaign.roles
        known = {"id": theirs.id or ours.id, "cluster": theirs.cluster or ours.cluster}
        asked = campaign.with_roles(features=None, user_features=(), item_features=(), **known)
        roles = with_units(asked, frame, columns)
        crowds = None
        if layout.crowds is None and not roles.user:
            crowds = crowds_among_copies(frame, content_hash(Features.of(frame)), roles)
        return cls(roles.unit if roles.unit != ours.unit else None, crowds)

    def __call__(self, frame: pl.DataFrame) -> pl.DataFrame:
        cluster = first_named(identity(frame, [self.column]), unpack(frame, CLUSTER))
        if self.crowds is not None:
            content = content_hash(Features.of(frame))
            cluster = first_named(np.where(np.isin(content, self.crowds), 0, content), cluster)
        return frame.with_columns(pack(**{CLUSTER: cluster}))
