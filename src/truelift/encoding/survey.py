"""A first look at a log, which settles its features' encoding and which rows belong together."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns import sampling, units
from truelift.campaigns.campaign import Campaign
from truelift.campaigns.observing import ARM, cell_of
from truelift.campaigns.roles import Roles
from truelift.encoding.assignment import decides
from truelift.encoding.binning import learn_column
from truelift.encoding.features import FEW_LABELS, RARE_LABEL, Binned, Column, Encoder, Features, Side
from truelift.encoding.layout import Layout
from truelift.encoding.rows import content_hash, first_named, has_repeats, identity
from truelift.feedback import counted, notice, quoted
from truelift.hashing import mix
from truelift.spelling import ages
from truelift.spelling.values import Reading
from truelift.tables.shards import Shards, unpack
from truelift.tables.sheets import name_key

_DISTINCT = 0.99


@dataclass(frozen=True)
class Survey:
    """A `frame` of observed rows, with the raw `features` and any `other_units` that were left out.

    While it holds the `parsed` columns, no pass over the log reads its files.
    """

    campaign: Campaign
    features: list[str]
    other_units: list[str]
    frame: pl.DataFrame
    seed: int
    parsed: Shards | None

    @classmethod
    def of(
        cls, campaign: Campaign, seed: int, within: Collection[str] | None = None, carry: Sequence[str] = ()
    ) -> Survey:
        """`within` limits the features that were not asked for by name. `carry` will be read later."""
        features, candidates, parsed = _usable(campaign, within), campaign.features, campaign.parsed(carry)
        others = [name for name in campaign.unit_names if name not in features]
        # One that only the audience lacks is not the user's choice, and a group there is asked about.
        others = [name for name in others if name not in candidates or units.names_a_person(name)]
        return cls(
            campaign, features, others, sampling.survey(campaign, [*features, *others], seed), seed, parsed
        )

    def layout(self) -> Layout:
        campaign, frame, learned = self.campaign, self.frame, self._columns()
        # A feature that decides the arm is refused later, as only the user knows whether it was by chance.
        deciding = {column.name for column, bins in learned if decides(bins, unpack(frame, ARM))}
        roles = with_units(campaign, frame, [*self.features, *self.other_units], deciding)
        ids = {name for name in (roles.id, roles.cluster) if name and units.names_a_unit(name)}
        columns = [c for c, _ in learned if c.name not in ids or c.name in roles.named_features]
        if flat := [c.name for c in columns if not c.varies]:
            notice(f"Not used, as they hold one value or never repeat: {quoted(sorted(flat))}.")
        columns = [column for column in columns if column.name not in flat]
        for side in ("user", "item"):
            if name := getattr(roles, side):
                columns.append(Column(name, "id", side))
        reading, bins_of = campaign.table.reading, {column.name: bins for column, bins in learned}
        encoder = Encoder(with_ids(columns, self._fitted_rows, reading), roles.as_of)

        bins = np.array([bins_of[column.name] for column in encoder.binned], np.uint8).reshape(-1, len(frame))
        content = content_hash(Features(bins.T, encoder.ids(frame, reading)))
        crowds = None if deciding else crowds_among_copies(frame, content, roles)
        distinct = crowds is not None or pl.Series(content).n_unique() > _DISTINCT * len(frame)
        return Layout(
            roles,
            campaign.arms,
            encoder,
            distinct,
            self.seed,
            crowds,
            controls_engage=campaign.controls_engage,
        )

    def _fitted_rows(self, columns: list[str]) -> Shards:
        return sampling.marked(self.campaign, columns, self.seed).map(sampling.thinned)

    def _columns(self) -> list[Binned]:
        """Each feature with its bins, in an order set by their content."""
        roles, reading, frame = self.campaign.roles, self.campaign.table.reading, self.frame
        present, cell = ages.present_day(roles.as_of, frame, reading), cell_of(frame)
        sides: dict[str, Side] = {name_key(name): "user" for name in roles.user_features}
        sides |= {name_key(name): "item" for name in roles.item_features}
        learned = [
            learn_column(frame[name], reading, sides.get(name_key(name), "both"), present)
            for name in self.features
        ]
        return sorted(learned, key=lambda pair: int(mix(pair[1], cell * 256).sum()))


def _usable(campaign: Campaign, within: Collection[str] | None) -> list[str]:
    """The features that a plan can be made on."""
    if within is None:
        return campaign.features
    usable = {name_key(name) for name in (*within, *campaign.roles.named_features)}
    if absent := [name for name in campaign.features if name_key(name) not in usable]:
        spare = [name for name in within if not campaign.table.has(name)]
        hint = f" If it has them as {quoted(spare)}, rename those." if spare else ""
        notice(f"The audience lacks {quoted(absent)}, so the model does without.{hint}")
    return [name for name in campaign.features if name not in absent]


def with_units(
    campaign: Campaign, frame: pl.DataFrame, columns: Sequence[str], skip: Collection[str] = ()
) -> Roles:
    """The campaign's roles, with any id or cluster that these raw columns turn out to hold."""
    roles = campaign.roles
    taken = {name_key(name) for name in roles.columns}
    columns = [name for name in columns if name_key(name) not in taken]
    asked_for = {name_key(name) for name in roles.named_features}
    unasked = [name for name in columns if name_key(name) not in asked_for]
    if not roles.person and (person := units.repeated_person(frame, unasked)):
        roles = replace(roles, id=person)
        notice(
            f"Column {person!r} repeats like a person's id, so it is taken as --id {person!r}: "
            f"{counted(len(frame) - frame[person].n_unique())} of {len(frame):,} repeat a person, and "
            "share a fold and an error. To learn from it, give it as --user."
        )
    columns = [name for name in columns if name not in skip and name != roles.id]
    if roles.cluster or not columns:
        return roles
    known = first_named(identity(frame, [roles.person]), mix(np.arange(len(frame))))
    unit = units.randomised_unit(frame, columns, known)
    if unit:
        notice(
            f"Rows with the same {unit!r} are in the same arm, as if it named a person or a group that "
            f"was assigned whole. It is taken as --cluster {unit!r}, so its rows share a fold and an error."
        )
    return replace(roles, cluster=unit)


def crowds_among_copies(frame: pl.DataFrame, content: Array, roles: Roles) -> Array | None:
    """`units.crowds`, if rows repeat beyond chance where no id or cluster holds them together. It says so."""
    if roles.cluster or (roles.id and frame[roles.id].n_unique() < _DISTINCT * len(frame)):
        return None
    if not (copies := has_repeats(content) and units.count_copies(frame, content)):
        return None
    notice(
        f"{counted(copies)} of {len(frame):,} repeat another row's features, far beyond chance. They "
        "are taken as copies of one person, who share a fold and an error. If a join made them, "
        "remove them, or they count in the totals."
    )
    return units.crowds(content)


def with_ids(columns: list[Column], read: Callable[[list[str]], Shards], reading: Reading) -> list[Column]:
    """Give an id to each user, item and one of many labels that recurs in the rows that `read` gives."""
    many = [c for c in columns if c.kind == "id" or len(c.levels or ()) > FEW_LABELS]
    if not many:
        return columns
    shards = read([column.name for column in many])
    hashes = shards.map(
        lambda frame: pl.DataFrame({c.name: c.hashes(frame, reading) for c in many})
    ).collect()

    def with_known(column: Column) -> Column:
        distinct, counts = np.unique(hashes[column.name], return_counts=True)
        least = 2 if column.kind == "id" else RARE_LABEL
        return replace(column, known=distinct[(counts >= least) & (distinct != 0)])

    return [with_known(c) if any(c is other for other in many) else c for c in columns]
