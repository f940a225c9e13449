"""A log, read and encoded once, for both fitting and judging."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from truelift.arrays import Array
from truelift.campaigns import sampling, units
from truelift.campaigns.campaign import Campaign
from truelift.campaigns.observing import ARM, BOUGHT, ENGAGED, KEY
from truelift.encoding import leaks
from truelift.encoding.binning import learn_column, learn_labels
from truelift.encoding.features import FEW_LABELS, RARE_LABEL, Column, Encoder, Features
from truelift.encoding.layout import Layout
from truelift.encoding.rows import CLUSTER, Rows, content_hash, first_named, identity
from truelift.encoding.survey import has_copies, with_known, with_units
from truelift.feedback import InputError, notice, quoted
from truelift.hashing import hash_text
from truelift.spelling import ages
from truelift.spelling.values import Reading
from truelift.tables.shards import Shards, pack, unpack
from truelift.tables.sheets import name_key

_CHECKED_ROWS = 250_000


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
        log = cls._read(campaign, layout, carry, surveyed)
        if campaign.roles.propensity is not None:
            return log
        features = zip(layout.encoder.binned, log.sample.rows.x.bins.T, strict=True)
        if codes := [
            column.name for column, bins in features if leaks.is_code(column, bins, log.sample.rows)
        ]:
            notice(
                f"Each value of {quoted(codes)} had a send rate of its own, and estimates adjust for that."
            )
            return replace(cls._read(campaign, layout, [*carry, *codes], surveyed), codes=codes)
        return log

    @classmethod
    def _read(cls, campaign: Campaign, layout: Layout, carry: Sequence[str], surveyed: bool) -> EncodedLog:
        layout, roles, reading = layout.at(campaign.roles.as_of), campaign.roles, campaign.table.reading
        campaign.table.find(carry)
        used = {name_key(name) for name in (*layout.inputs, *roles.named_features, *carry)}
        spare = [name for name in campaign.features if name_key(name) not in used]
        spare += [name for name in ages.as_of_columns(roles.as_of) if name not in roles.adjust_for]
        hints = [] if surveyed else [name for name in campaign.table.columns if units.names_a_unit(name)]
        carry = [*carry, *roles.adjust_for]
        raw = [*carry, *spare, *hints, *filter(None, [roles.id, roles.user, roles.cluster, layout.roles.id])]
        columns, arms = [*layout.inputs, *raw], layout.arms_in(campaign)

        some = layout.encode(sampling.thinned(campaign, columns, layout.seed, arms), reading, raw)
        if sampling.is_large(campaign):
            shards = layout.encode(campaign.observed(columns, arms), reading, raw)
        else:
            shards = some = some.keep("Reading")
        frame = some.collect().sort(KEY, ARM, ENGAGED, BOUGHT)
        if not surveyed:
            clusters = _Clusters.of(campaign, layout, frame, [*hints, *spare])
            shards, frame = shards.map(clusters), clusters(frame)
            spare = [name for name in spare if name != clusters.column]
        unneeded = set(raw) - set(carry)
        shards = shards.map(lambda encoded: encoded.drop(unneeded))
        clustered = bool(layout.roles.unit) or frame[CLUSTER].n_unique() < len(frame)
        return cls(campaign, layout, shards, frame, spare, clustered)

    @property
    def reading(self) -> Reading:
        return self.campaign.table.reading

    @cached_property
    def rows(self) -> Rows:
        return Rows.of(self.frame)

    @cached_property
    def sample(self) -> EncodedLog:
        """With few enough rows in `frame` to test every column quickly. They are in the order of a hash."""
        return (
            self if len(self.frame) <= _CHECKED_ROWS else replace(self, frame=self.frame.head(_CHECKED_ROWS))
        )

    def binned(self, names: Sequence[str]) -> list[tuple[Column, Array]]:
        """Raw columns of `frame` with their bins, leaving out any that could not be a feature."""
        learned = []
        for name in names:
            with suppress(InputError):
                learned.append(learn_column(self.frame[name], self.reading))
        return learned

    @cached_property
    def covariates(self) -> Encoder:
        """The columns of `adjust_for`, and the `codes`. Each log has its own waves or sites.

        A number or a date whose values recur may be a code, so it is also taken as a label.
        """
        columns = []
        for name in sorted({*self.campaign.roles.adjust_for, *self.codes}):
            raw = self.frame[name]
            column = learn_column(raw, self.reading)[0]
            columns += [column] * (name not in self.codes)
            if column.kind != "label" and 4 < raw.n_unique() <= len(raw) / RARE_LABEL:
                columns.append(learn_labels(raw)[0])
        return Encoder([self._with_ids(column) for column in columns if column.varies])

    def _with_ids(self, column: Column) -> Column:
        if len(column.levels or ()) <= FEW_LABELS:
            return column
        return with_known(column, hash_text(column.parse(self.frame[column.name], self.reading)))

    @cached_property
    def adjusted_layout(self) -> Layout:
        """The layout with all that estimates adjust for: the covariates, then the features."""
        encoder = self.layout.encoder
        return replace(self.layout, encoder=Encoder([*self.covariates.columns, *encoder.columns]))

    @cached_property
    def adjusted_rows(self) -> Rows:
        """`rows`, in the columns of `adjusted_layout`."""
        return with_covariates(self.frame, self.covariates, self.reading)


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
        content = content_hash(Features.of(frame))
        copied = layout.crowds is None and not roles.user and has_copies(frame, content, roles)
        return cls(roles.unit if roles.unit != ours.unit else None, units.crowds(content) if copied else None)

    def __call__(self, frame: pl.DataFrame) -> pl.DataFrame:
        cluster = first_named(identity(frame, [self.column]), unpack(frame, CLUSTER))
        if self.crowds is not None:
            content = content_hash(Features.of(frame))
            cluster = first_named(content * ~pl.Series(content).is_in(self.crowds).to_numpy(), cluster)
        return frame.with_columns(pack(**{CLUSTER: cluster}))
