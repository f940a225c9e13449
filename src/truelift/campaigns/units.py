"""Rows that are not independent, though no role says so: repeated people, copies and randomised groups.

Each shows in the arms. Independent rows that happen to share a value were assigned separately, and
rows of one unit were assigned together.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.observing import ARM, GIVEN, cell_of, raw_hash
from truelift.campaigns.roles import words
from truelift.spelling import values
from truelift.tables.shards import unpack

_CODE = r" ?(id|no|nr|num|number|key|code|ref|hash|uuid)"
_PERSON = re.compile(
    r"(customer|cust|user|client|member|person|account|subscriber|visitor|shopper|buyer|patient|player|rider"
    rf"|employee|contact|e ?mail)({_CODE})?|(device|cookie|loyalty|card|crm|profile){_CODE}|u?u?id"
)
_GROUP = re.compile(
    r"(\w+ )?(store|shop|branch|outlet|site|location|city|town|region|market|geo|dma|zip|postcode|district"
    rf"|school|class|clinic|team|company|household|family|cluster)({_CODE}| name)?"
)
_TOGETHER = 0.8  # Of the way from chance to always. Confounding alone puts like rows in one arm less often.
_CROWD = 50  # More rows than this with the same features are a segment, not one person.


def names_a_person(name: str) -> bool:
    return bool(_PERSON.fullmatch(words(name)))


def names_a_unit(name: str) -> bool:
    return names_a_person(name) or bool(_GROUP.fullmatch(words(name)))


@dataclass(frozen=True)
class Groups:
    """The groups of two or more rows that share a value. `counts` is shaped (groups, arms)."""

    counts: Array
    arm_shares: Array

    @classmethod
    def of(cls, value: Array, arm: Array) -> Groups:
        distinct, group = np.unique(value, return_inverse=True)
        arms = int(arm.max(initial=0)) + 1
        counts = np.bincount(group * arms + arm, minlength=len(distinct) * arms).reshape(-1, arms)
        return cls(counts[counts.sum(axis=1) > 1], counts.sum(axis=0) / max(len(arm), 1))

    @property
    def sizes(self) -> Array:
        return self.counts.sum(axis=1)

    @property
    def _mixed_by_chance(self) -> float:
        return float((1 - (self.arm_shares ** self.sizes[:, None]).sum(axis=1)).sum())

    @property
    def all_alike(self) -> bool:
        """Whether next to no group holds two arms, where chance would have mixed many."""
        mixed, by_chance = np.count_nonzero(self.counts.max(axis=1) < self.sizes), self._mixed_by_chance
        enough = by_chance >= 15 or (by_chance >= 5.9 and np.median(self.sizes) >= 10)
        return bool(enough and mixed <= 0.05 * by_chance)

    @property
    def assigned_whole(self) -> bool:
        """Whether the groups are like that, and each arm has several."""
        return self.all_alike and np.count_nonzero(self.counts, axis=0)[self.arm_shares > 0].min() >= 2


def repeated_person(frame: pl.DataFrame, columns: Sequence[str]) -> str | None:
    """A column that is named like a person's id, and repeats like one."""
    for name in sorted(filter(names_a_person, columns)):
        codes = _codes(frame[name]).drop_nulls()
        people = codes.n_unique()
        if max(_CROWD, len(codes) / 100) <= people < 0.995 * len(codes):
            return name
    return None


def randomised_unit(frame: pl.DataFrame, columns: Sequence[str], known: Array) -> str | None:
    """The column with the largest groups that were assigned whole, among rows not already `known` alike."""
    arm = unpack(frame, ARM).astype(np.intp)
    first = np.unique(known + arm.astype(np.uint64), return_index=True)[1]
    found = []
    for name in columns:
        codes = _codes(frame[name].gather(first))
        named = codes.is_not_null().to_numpy()
        repeats = named.mean() > 0.9 and (distinct := codes.n_unique()) < len(codes)
        if repeats and Groups.of(raw_hash(codes)[named], arm[first][named]).assigned_whole:
            found.append((not names_a_unit(name), distinct, name))
    return min(found)[-1] if found else None


def _codes(column: pl.Series) -> pl.Series:
    """The values that could be ids: text and whole numbers."""
    if column.dtype.is_integer():
        return column
    if column.dtype.is_float():
        return column.set((column % 1 != 0).fill_null(False), None)
    if column.dtype in (pl.String, pl.Categorical, pl.Enum):
        text = values.text(column)
        return text.set(text.str.contains(r"^\W?[\d.,]*[.,]\d*[1-9]\d*\W?$").fill_null(False), None)
    return column.clear(len(column))


def count_copies(frame: pl.DataFrame, content: Array) -> int:
    """How many rows repeat another's features, if that happens far beyond chance; otherwise 0."""
    arm = unpack(frame, ARM).astype(np.intp)
    groups = Groups.of(content, arm)
    counts = groups.counts[groups.sizes <= _CROWD]
    sizes = counts.sum(axis=1)
    chances = unpack(frame, GIVEN) if GIVEN in frame.columns else groups.arm_shares[None]
    by_chance = float((chances**2).sum(axis=1).mean())  # That two rows are in the same arm.
    excess = ((counts * (counts - 1)).sum(axis=1) / (sizes * (sizes - 1)) - by_chance).sum()
    noise = np.sqrt(len(sizes) * by_chance * (1 - by_chance))
    if excess > max(4 * noise, _TOGETHER * len(sizes) * (1 - by_chance)):
        return int((sizes - 1).sum())
    # A whole log that was repeated shows even where its features are few: no row is alone.
    twins = np.unique(content + cell_of(frame).astype(np.uint64), return_counts=True)[1]
    times = int(np.gcd.reduce(twins))
    return len(content) - len(content) // times if np.count_nonzero(twins <= 3 * times) >= 20 else 0


def crowds(content: Array) -> Array:
    """The combinations of features that are too common to be one person's."""
    distinct, counts = np.unique(content, return_counts=True)
    return distinct[counts > max(_CROWD, 0.005 * len(content))]
