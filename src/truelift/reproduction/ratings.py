"""The incentive paper's semi-synthetic benchmark, built from ratings. Its strata are model-labelled."""

from __future__ import annotations

import os
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import polars as pl
from scipy.special import expit

from truelift.arrays import Array
from truelift.encoding.features import Column, Encoder, Features
from truelift.feedback import InputError, counted, quoted
from truelift.five_strata import STRATA
from truelift.models.learners import NCF
from truelift.spelling import values
from truelift.spelling.values import Reading
from truelift.tables.table import Source, open_table

_NAMES = {
    "user": ("user", "user_id", "userid"),
    "item": ("item", "item_id", "itemid", "movieid", "movie_id", "video_id", "business_id"),
    "rating": ("rating", "watch_ratio", "stars"),
}
_IN_ZIP = ("ratings.dat", "u.data", "ratings.csv", "small_matrix.csv")
UNRATED, TEST_SHARE, WATCH_SAMPLE = 0.8, 0.3, 0.2


def read_ratings(source: Source, reading: Reading | None = None) -> pl.DataFrame:
    """`user`, `item` and `rating` from MovieLens, Yelp or KuaiRec. Of a repeated pair, the last counts."""
    if isinstance(source, str | os.PathLike) and zipfile.is_zipfile(source) and Path(source).suffix == ".zip":
        with zipfile.ZipFile(source) as archive, tempfile.TemporaryDirectory() as folder:
            if not (inside := [name for name in archive.namelist() if Path(name).name in _IN_ZIP]):
                raise InputError(f"{source} holds none of {quoted(_IN_ZIP)}. Give the ratings file itself.")
            return read_ratings(archive.extract(inside[0], folder), reading)
    table = open_table(source, [name for names in _NAMES.values() for name in names], reading, list(_NAMES))
    columns = [next(filter(table.has, names), role) for role, names in _NAMES.items()]
    _, user, item, rating = table.read(columns).collect()
    stars = values.numbers(rating, table.reading)
    ratings = pl.DataFrame({"user": values.text(user), "item": values.text(item), "rating": stars})
    blank = len(ratings) - len(ratings.drop_nulls())
    if blank or len(ratings) < 100:
        raise InputError(
            f"{table.name} has {counted(len(ratings))}, {blank:,} with a blank. It needs 100 or more, all "
            "whole."
        )
    return ratings.unique(["user", "item"], keep="last").sort("user", "item")


class _Factorisation(NCF):
    join: ClassVar[str] = "dot"


@dataclass(frozen=True)
class Benchmark:
    """`pairs` has `user`, `item`, `stratum`, `propensity`, `treated`, `engaged`, `bought` and `test`."""

    pairs: pl.DataFrame
    users: int
    items: int
    interactions: int


def build(
    ratings: pl.DataFrame,
    *,
    labels: str = "code",
    assignment: str = "code",
    device: str = "auto",
    seed: int = 0,
) -> Benchmark:
    """Label each pair's stratum, assign treatment and split the pairs. The arguments are `reproduce`'s."""
    if labels not in ("code", "text") or assignment not in ("code", "random"):
        raise InputError("--labels must be code or text, and --assignment code or random.")
    rng = np.random.default_rng(seed % 2**64)
    user, item = (ratings[name].rank("dense").to_numpy().astype(np.int64) - 1 for name in ("user", "item"))
    users, items, rating = int(user.max()) + 1, int(item.max()) + 1, ratings["rating"].to_numpy()
    liked = rating > 3
    if (2 * rating % 1).any():  # Not whole or half stars, so watch ratios.
        kept = rng.random(len(rating)) < WATCH_SAMPLE
        user, item, liked = user[kept], item[kept], rating[kept] > 0.6
    rated = len(liked)
    unrated = _unrated(user * items + item, users * items, round(UNRATED * rated), rng)
    ids = np.column_stack([np.r_[user, unrated // items], np.r_[item, unrated % items]])

    score, stratum = _additive(ids, liked), np.full(len(ids), STRATA.index("coupon_taker"))
    for rows, halves in (
        (np.flatnonzero(liked), ["always_buyer", "coupon_buyer"]),
        (np.arange(rated, len(ids)), ["never_taker", "never_buyer"]),
    ):
        lower, higher = map(STRATA.index, halves if labels == "code" else reversed(halves))
        stratum[rows] = higher
        stratum[rows[score[rows].argsort(kind="stable")[: len(rows) // 2]]] = lower
    chance = _leaky_chances(ids, liked, device, rng) if assignment == "code" else np.full(len(ids), 0.5)
    sent, kind = rng.random(len(ids)) < chance, pl.col("stratum")
    pairs = pl.DataFrame(ids, schema=["user", "item"], orient="row")
    pairs = pairs.with_columns(
        stratum=np.array(STRATA)[stratum], propensity=chance, treated=sent
    ).with_columns(
        engaged=pl.col("treated") & kind.is_in(["coupon_taker", "coupon_buyer", "always_buyer"]),
        bought=kind.is_in(["never_taker", "always_buyer"]) | (pl.col("treated") & (kind == "coupon_buyer")),
        test=rng.random(len(ids)) < TEST_SHARE,
    )
    return Benchmark(pairs, users, items, len(ratings))


def _unrated(rated: Array, pairs: int, count: int, rng: np.random.Generator) -> Array:
    drawn = rng.choice(pairs, min(pairs, count + len(rated)), replace=False)
    return drawn[~np.isin(drawn, rated)][:count]


def _additive(ids: Array, liked: Array) -> Array:
    """A logistic rating model with a ridge effect for each user and item, fitted on the first rows."""
    link = np.zeros(len(ids))
    effects = [np.zeros(column.max() + 1) for column in ids.T]
    for _ in range(15):
        for effect, index in zip(effects, ids.T, strict=True):
            chance, rated = expit(link[: len(liked)]), index[: len(liked)]
            gradient = np.bincount(rated, chance - liked, len(effect)) + effect
            hessian = np.bincount(rated, chance * (1 - chance), len(effect)) + 1
            step = -gradient / hessian
            effect += step
            link += step[index]
    return link


def _leaky_chances(ids: Array, liked: Array, device: str, rng: np.random.Generator) -> Array:
    sides = zip(("user", "item"), ids.max(axis=0) + 1, strict=True)
    encoder = Encoder([Column(side, "id", side, known=np.arange(count)) for side, count in sides])  # type: ignore[arg-type]
    x = Features(np.zeros((len(ids), 0), np.uint8), (ids + 1).astype(np.int32))
    fit = _Factorisation.paper(device=device).regress(
        encoder, x[: len(liked)], liked[:, None], np.ones(len(liked)), rng
    )
    return np.concatenate([fit(x[start : start + 50_000])[:, 0] for start in range(0, len(x), 50_000)])
