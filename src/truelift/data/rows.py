"""A log as encoded rows, each with a fold that is a function of the row alone."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import polars as pl

from truelift.cells import Array, Cells
from truelift.data import values
from truelift.data.campaign import ARM, BOUGHT, ENGAGED, GIVEN, REVENUE, Campaign
from truelift.data.features import FEW_LABELS, RARE_LABEL, Column, Encoder, Features, Side, learn_column
from truelift.data.roles import Arms, Roles, arm_keys
from truelift.data.shards import ROW, Shards, pack, unpack
from truelift.data.sheets import name_key
from truelift.data.values import Reading
from truelift.feedback import InputError, notice, quoted
from truelift.hashing import hash_rows, hash_text, mix, uniform

FOLDS = 4
FIT_ROWS = 1_500_000
KEY, FOLD, CLUSTER, WEIGHT, PROPENSITY = (
    f"__{name}__" for name in ("key", "fold", "cluster", "weight", "propensity")
)
_SURVEY_ROWS, _SURVEY_CELLS = 300_000, 20_000_000
_DISTINCT = 0.99


@dataclass(frozen=True)
class Rows:
    """Encoded rows in memory. `arm` is 0 for the control; `propensity` has a column for each arm."""

    x: Features
    arm: Array
    engaged: Array
    bought: Array
    weight: Array
    key: Array
    fold: Array
    cluster: Array
    revenue: Array | None
    propensity: Array | None

    @classmethod
    def of(cls, frame: pl.DataFrame) -> Rows:
        def optional(*names: str) -> Array | None:
            return next((unpack(frame, name) for name in names if name in frame.columns), None)

        weight = optional(WEIGHT)
        return cls(
            Features.of(frame),
            unpack(frame, ARM).astype(np.intp),
            unpack(frame, ENGAGED) == 1,
            unpack(frame, BOUGHT) == 1,
            np.ones(len(frame)) if weight is None else weight,
            unpack(frame, KEY),
            unpack(frame, FOLD),
            unpack(frame, CLUSTER),
            optional(REVENUE),
            optional(PROPENSITY, GIVEN),
        )

    def __len__(self) -> int:
        return len(self.arm)

    def __getitem__(self, rows: Array) -> Rows:
        parts: list[Any] = [getattr(self, field.name) for field in fields(self)]
        chosen: list[Any] = [None if part is None else part[rows] for part in parts]
        return Rows(*chosen)

    @property
    def cell(self) -> Array:
        return cell_number(self.arm, self.engaged, self.bought)

    def observed(self, offers: int) -> Cells:
        """What each row did. A column means something only on rows of its own arm."""
        c, y = self.engaged[:, None].repeat(offers, 1), self.bought[:, None]
        cells = Cells(Cells.of(y, ~c & y, c & ~y, c & y).values.astype(float))
        return cells if self.revenue is None else cells.with_order_values(self.revenue[:, None])

    def doubly_robust(self, predicted: Cells) -> Cells:
        """Unbiased scores for the cells, if either the predictions or the propensities are right."""
        own = self.arm[:, None] == predicted.arm_of_column
        weight = own / np.asarray(self.propensity)[np.arange(len(self)), self.arm][:, None]
        residual = self.observed(predicted.offers).values - predicted.values
        return Cells(predicted.values + weight[:, None, :] * residual)


def cell_number(arm: Array, engaged: Array, bought: Array) -> Array:
    return 4 * arm.astype(np.intp) + 2 * engaged + bought


def _cell(frame: pl.DataFrame) -> Array:
    return cell_number(*(unpack(frame, name) for name in (ARM, ENGAGED, BOUGHT)))


def keep_chances(counts: Array, limit: float) -> Array:
    """The chance of keeping a row of each cell, so that rare cells stay whole within the limit."""
    sizes = np.sort(counts)
    level = ((limit - sizes.cumsum() + sizes) / np.arange(len(sizes), 0, -1)).max()
    return np.minimum(1, level / counts.clip(min=1)) if counts.sum() > limit else np.ones(len(counts))


def identity(frame: pl.DataFrame, columns: Sequence[str]) -> Array:
    """A hash of the id columns; 0 where all of them are blank."""
    hashes = np.zeros(len(frame), np.uint64)
    for name in columns:
        part = hash_text(values.text(frame[name]))
        hashes = np.where(part == 0, hashes, mix(part, hashes))
    return hashes


@dataclass(frozen=True)
class Layout:
    """How a log becomes rows. A model keeps it, so that any later log is folded in the same way.

    A row's fold comes from its `id`. Without one it comes from its features where they tell rows
    apart (`distinct`), and otherwise from all that it holds and its number among identical rows.
    """

    roles: Roles
    arms: Arms
    encoder: Encoder
    distinct: bool
    seed: int

    @classmethod
    def learn(cls, campaign: Campaign, seed: int, within: Collection[str] | None = None) -> Layout:
        """Learn the encoding. `within` limits the features that were not asked for by name."""
        roles, reading, names = campaign.roles, campaign.table.reading, campaign.features
        if within is not None:
            usable = {name_key(name) for name in (*within, *roles.named_features)}
            if absent := [name for name in names if name_key(name) not in usable]:
                spare = [name for name in within if not campaign.table.has(name)]
                hint = f" If it has them as {quoted(spare)}, rename those." * bool(spare)
                notice(f"The audience lacks {quoted(absent)}, so the model does without.{hint}")
            names = [name for name in names if name not in absent]
        share = min(_SURVEY_ROWS, _SURVEY_CELLS / (len(names) + 1)) / len(campaign)
        survey = campaign.observed(names).map(lambda f: f.filter(_luck(f, seed, "survey") < share))
        frame = survey.collect()
        sides: dict[str, Side] = {name_key(name): "user" for name in roles.user_features}
        sides |= {name_key(name): "item" for name in roles.item_features}
        cell = _cell(frame)
        learned = [learn_column(frame[n], reading, sides.get(name_key(n), "both")) for n in names]
        columns = [column for column, _ in sorted(learned, key=lambda pair: mix(pair[1], cell * 256).sum())]
        if flat := [c.name for c in columns if np.count_nonzero(np.asarray(c.shares)) < 2]:
            notice(f"Not used, as they hold one value or never repeat: {quoted(sorted(flat))}.")
        columns = [column for column in columns if column.name not in flat]
        for side in ("user", "item"):
            if name := getattr(roles, side):
                columns.append(Column(name, "id", side))
        encoder = Encoder(_with_ids(columns, campaign, seed))
        content = content_hash(encoder.encode(frame, reading))
        distinct = pl.Series(content).n_unique() > _DISTINCT * len(content)
        return cls(roles, campaign.arms, encoder, distinct, seed)

    def rows(self, campaign: Campaign, carry: Sequence[str] = (), *, sample: bool = False) -> Shards:
        """The log in the columns that `Rows.of` reads, with the raw columns `carry`.

        With `sample`, a log too large to fit is thinned, and each row has a `WEIGHT`.
        """
        shards = campaign.observed(
            [*self.encoder.names, *self.roles.identifiers, *carry], self._arms_in(campaign)
        )
        if sample and len(campaign) > FIT_ROWS:
            shards = _thinned(shards, campaign, self.seed)
        reading = campaign.table.reading
        shards = shards.map(lambda frame: self._encode(frame, reading, carry))
        if not self.distinct:
            shards = shards.regroup(KEY).map(_number_twins)
        return shards.map(self._fold)

    def _arms_in(self, campaign: Campaign) -> Arms:
        """A log's arms in this layout's order. A control, or a lone offer, may go by another label."""
        ours, theirs = self.arms.offers, campaign.arms
        if len(ours) == len(theirs.offers) == 1:
            return theirs
        if sorted(arm_keys(pl.Series(ours))) != sorted(arm_keys(pl.Series(theirs.offers))):
            raise InputError(
                f"The log's offers are {quoted(theirs.offers, 20)}, but the model's are "
                f"{quoted(ours, 20)}. Label them alike."
            )
        return Arms(theirs.control, ours)

    def _encode(self, frame: pl.DataFrame, reading: Reading, carry: Sequence[str]) -> pl.DataFrame:
        x, roles = self.encoder.encode(frame, reading), self.roles
        owner = identity(frame, [roles.id] if roles.id else [])
        cluster = identity(frame, [roles.user]) if roles.user else owner
        key = mix(content_hash(x), owner) if self.distinct else mix(mix(content_hash(x), owner), _cell(frame))
        kept = [ROW, ARM, ENGAGED, BOUGHT, REVENUE, GIVEN, WEIGHT, *dict.fromkeys(carry)]
        return frame[[name for name in kept if name in frame.columns]].with_columns(
            *x.packed(), *pack(**{KEY: key, CLUSTER: cluster, FOLD: owner})
        )

    def _fold(self, frame: pl.DataFrame) -> pl.DataFrame:
        """A row with no id is its own cluster, and has a fold of its own."""
        key, cluster, owner = (unpack(frame, name) for name in (KEY, CLUSTER, FOLD))
        cluster, owner = (np.where(named == 0, key, named) for named in (cluster, owner))
        fold = (uniform(owner, self.seed, "fold") * FOLDS).astype(np.int8)
        return frame.with_columns(pack(**{CLUSTER: cluster, FOLD: fold}))

    def training_rows(self, campaign: Campaign) -> Rows:
        """The rows to fit, in an order that does not depend on the file's."""
        return Rows.of(self.rows(campaign, sample=True).collect().sort(KEY, ARM, ENGAGED, BOUGHT))

    def campaign(self, log: Any, reading: Reading | None = None) -> Campaign:
        """A log to be judged by a model with this layout."""
        roles = replace(self.roles, user_features=(), item_features=())
        campaign = log if isinstance(log, Campaign) else Campaign.like(log, roles, reading)
        campaign.table.find([*self.encoder.names, *roles.identifiers], ", which the model needs")
        for role in ("engagement", "revenue"):
            if bool(getattr(roles, role)) != bool(getattr(campaign.roles, role)):
                raise InputError(f"Give the {role} column to both the model and the log, or neither.")
        return campaign


def _luck(frame: pl.DataFrame, seed: int, purpose: str) -> Array:
    return uniform(unpack(frame, ROW), seed, purpose)


def content_hash(x: Features) -> Array:
    return mix(hash_rows(x.bins), hash_rows(x.ids))


def _number_twins(frame: pl.DataFrame) -> pl.DataFrame:
    """Give identical rows different keys, in an order that does not depend on the file's."""
    others = [name for name, dtype in frame.schema.items() if not dtype.is_nested() and name != ROW]
    frame = frame.sort(KEY, *(name for name in others if name != KEY))
    key = unpack(frame, KEY)
    return frame.with_columns(pack(**{KEY: mix(key, np.arange(len(key)) - np.searchsorted(key, key))}))


def _thinned(shards: Shards, campaign: Campaign, seed: int) -> Shards:
    cells = campaign.cells
    numbers = cell_number(*(cells[name].to_numpy() for name in ("arm", "engaged", "bought")))
    chances = keep_chances(np.bincount(numbers, cells["rows"].to_numpy()), FIT_ROWS)

    def thin(frame: pl.DataFrame) -> pl.DataFrame:
        chance = chances[_cell(frame)]
        return frame.with_columns(pack(**{WEIGHT: 1 / chance})).filter(_luck(frame, seed, "thin") < chance)

    return shards.map(thin)


def _with_ids(columns: list[Column], campaign: Campaign, seed: int) -> list[Column]:
    """Give an id to each user and item that will be fitted, and to each of many labels."""
    many = [c for c in columns if c.kind == "id" or len(c.levels or ()) > FEW_LABELS]
    if not many:
        return columns
    reading = campaign.table.reading
    shards = _thinned(campaign.observed([column.name for column in many]), campaign, seed)
    hashes = shards.map(
        lambda f: pl.DataFrame({c.name: hash_text(c.parse(f[c.name], reading)) for c in many})
    ).collect()
    with_ids = {}
    for column in many:
        distinct, counts = np.unique(hashes[column.name].to_numpy(), return_counts=True)
        least = 2 if column.kind == "id" else RARE_LABEL
        with_ids[column.name] = replace(column, known=distinct[(counts >= least) & (distinct != 0)])
    return [with_ids.get(column.name, column) for column in columns]
