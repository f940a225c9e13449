"""How a log becomes encoded rows, each with a fold that is a function of the row alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.arms import Arms, arm_keys
from truelift.campaigns.campaign import Campaign
from truelift.campaigns.observing import (
    AMOUNT,
    ARM,
    BOUGHT,
    ENGAGED,
    GIVEN,
    GUARDRAILS,
    KEY,
    LATER,
    PERIOD,
    PERIOD_LABEL,
    POSITION,
    REVENUE,
    WEIGHT,
    cell_of,
    numbered,
)
from truelift.campaigns.roles import Roles
from truelift.campaigns.sampling import CHANCE
from truelift.encoding.features import BINS, Encoder, Features
from truelift.encoding.rows import CLUSTER, FOLD, FOLDS, PERSON, content_hash, first_named, identity
from truelift.feedback import InputError, quoted
from truelift.hashing import mix, uniform
from truelift.spelling.values import Reading
from truelift.tables.shards import ROW, Shards, pack, unpack
from truelift.tables.sheets import name_key
from truelift.tables.table import Source


@dataclass(frozen=True)
class Layout:
    """How a log becomes rows. A model keeps it, so that any later log is folded in the same way.

    A row's fold comes from its cluster, or else its id. Without either it comes from its features where
    they tell rows apart, and otherwise from all that it holds and its number among identical rows.

    Attributes:
        distinct: Whether the features tell rows apart.
        crowds: Set where the log holds copies. Rows with the same features are then one person whatever
            their ids, unless the hash of those features is among these.
        verbatim: Whether the id `7.0` differs from `7`, as it does in format 1.
        controls_engage: Whether any did in the log.
    """

    roles: Roles
    arms: Arms
    encoder: Encoder
    distinct: bool
    seed: int
    crowds: Array | None = None
    verbatim: bool = False
    controls_engage: bool = False

    @property
    def classic(self) -> bool:
        """Whether it is the papers' setting: a yes-or-no outcome, separate offers and no control engaged."""
        return not (self.roles.numeric or self.roles.dose or self.controls_engage)

    def at(self, as_of: str | None) -> Layout:
        """The same layout, counting ages from another column or date."""
        if as_of is None or not self.roles.as_of:
            return self
        return replace(self, encoder=replace(self.encoder, as_of=as_of))

    @cached_property
    def inputs(self) -> list[str]:
        """The columns that a log must have, besides those of what happened."""
        return [*self.encoder.inputs, *self.roles.identifiers, *filter(None, [self.roles.cluster])]

    def campaign(self, log: Campaign | Source, reading: Reading | None = None) -> Campaign:
        """A log to be judged by a model with this layout."""
        roles = self.roles
        campaign = log if isinstance(log, Campaign) else Campaign.like(log, roles, reading)
        campaign.table.find(self.at(campaign.roles.as_of).inputs, ", which the model needs")
        for role in ("engagement", "revenue", "dose"):
            if bool(getattr(roles, role)) != bool(getattr(campaign.roles, role)):
                raise InputError(f"Give the {role} column to both the model and the log, or neither.")
        if roles.numeric != campaign.roles.numeric:
            raise InputError(
                f"The model's outcome is {'a number' if roles.numeric else 'yes or no'}, and this log's "
                f"{campaign.roles.outcome!r} is not. Give the same outcome, or its --outcome-kind."
            )
        if list(map(name_key, roles.guardrails)) != list(map(name_key, campaign.roles.guardrails)):
            raise InputError(
                f"Give the log the model's --guardrail columns: {quoted(roles.guardrails) or 'none'}."
            )
        if (roles.goal == "min") != (campaign.roles.goal == "min"):
            raise InputError(f"The model was fitted to {roles.aim}. Give the log the same --goal.")
        return campaign

    def arms_in(self, campaign: Campaign) -> Arms:
        """A log's arms in this layout's order. A control, or a lone offer, may go by another label."""
        ours, theirs = self.arms.offers, campaign.arms
        if self.arms.doses:
            return self.arms
        if len(ours) == len(theirs.offers) == 1:
            return theirs
        if sorted(arm_keys(pl.Series(ours))) != sorted(arm_keys(pl.Series(theirs.offers))):
            raise InputError(
                f"The log's offers are {quoted(theirs.offers, 20)}, but the model's are "
                f"{quoted(ours, 20)}. Label them alike."
            )
        return Arms(theirs.control, ours)

    def folded(self, encoded: Shards) -> Shards:
        """Rows from `encode`, now in the columns that `Rows.of` reads, with `PERSON`."""
        if not self.distinct or (self.crowds is not None and len(self.crowds)):
            return encoded.regroup(KEY).map(self._number_twins).map(self._fold).keep()
        return encoded.map(self._fold)

    def _coincides(self, content: Array) -> Array:
        """Which rows have features that other people have too."""
        if self.crowds is None:
            return np.full(len(content), not self.distinct)
        return np.isin(content, self.crowds)

    def encode(self, frame: pl.DataFrame, reading: Reading, carry: Sequence[str]) -> pl.DataFrame:
        """Observed rows with their features and the hashes of their units, and the raw columns `carry`."""
        x, roles = self.encoder.encode(frame, reading), self.roles
        named, user, cluster = (
            identity(frame, [n], self.verbatim) for n in (roles.id, roles.user, roles.cluster)
        )
        owner, content = named if self.crowds is None else np.zeros_like(named), content_hash(x)
        key = mix(content, owner)
        units_of_row = {
            KEY: np.where(self._coincides(content), mix(key, cell_of(frame)), key),
            PERSON: first_named(user, named),
            CLUSTER: first_named(cluster, user, owner),
            FOLD: first_named(cluster, owner),
        }
        observed = ARM, ENGAGED, BOUGHT, REVENUE, AMOUNT, POSITION, GUARDRAILS, GIVEN, WEIGHT
        kept = [ROW, *observed, LATER, PERIOD, PERIOD_LABEL, *dict.fromkeys(carry), CHANCE]
        frame = frame[[name for name in kept if name in frame.columns]]
        return frame.with_columns(*x.packed(), *pack(**units_of_row))

    def _number_twins(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Give identical rows different keys, in an order that does not depend on the file's."""
        others = [name for name, dtype in frame.schema.items() if not dtype.is_nested()]
        frame = frame.sort(KEY, *(name for name in others if name not in (ROW, KEY) and BINS not in name))
        key, twin = unpack(frame, KEY), self._coincides(content_hash(Features.of(frame)))
        return frame.with_columns(pack(**{KEY: np.where(twin, numbered(key), key)}))

    def _fold(self, frame: pl.DataFrame) -> pl.DataFrame:
        """A row with no id is its own person and cluster, and has a fold of its own."""
        key = unpack(frame, KEY)
        person, cluster, owner = (first_named(unpack(frame, name), key) for name in (PERSON, CLUSTER, FOLD))
        fold = (uniform(owner, self.seed, "fold") * FOLDS).astype(np.int8)
        return frame.with_columns(pack(**{PERSON: person, CLUSTER: cluster, FOLD: fold}))
