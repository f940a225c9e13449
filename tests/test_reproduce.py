import zipfile

import needs
import numpy as np
import polars as pl
import pytest

import truelift as tl
from truelift.reproduction.ratings import build, read_ratings


@pytest.fixture(scope="module")
def ratings():
    rng = np.random.default_rng(0)
    user, item = np.divmod(rng.choice(200 * 100, 6000, replace=False), 100)
    stars = (
        3.4 + rng.normal(0, 0.7, 200)[user] + rng.normal(0, 0.7, 100)[item] + rng.normal(0, 0.5, 6000)
    ).round()
    return pl.DataFrame(
        {"user": user + 1, "item": item + 1, "rating": stars.clip(1, 5).astype(int), "time": 978300760}
    )


def test_every_official_format_gives_the_same_ratings(ratings, tmp_path):
    bare = ratings.write_csv(include_header=False)
    yelp = pl.concat([ratings[:50].with_columns(rating=1), ratings], how="vertical_relaxed").cast(
        {"rating": pl.Float64}
    )
    kuairec = ratings.select(
        user_id="user",
        video_id="item",
        play_duration=1,
        time=pl.lit("2020-07-05 05:27:48"),
        watch_ratio="rating",
    )
    forms = {
        "ratings.dat": bare.replace(",", "::"),
        "u.data": bare.replace(",", "\t"),
        "yelp.rating": yelp.write_csv(include_header=False, separator="\t"),
        "small_matrix.csv": kuairec.write_csv(),
    }
    with zipfile.ZipFile(tmp_path / "ml-1m.zip", "w") as archive:
        archive.writestr("ml-1m/ratings.dat", forms["ratings.dat"])
    for name, text in forms.items():
        (tmp_path / name).write_text(text)
    for path in tmp_path.iterdir():
        assert read_ratings(path).equals(read_ratings(ratings)), path.name


@needs.torch
def test_the_protocol_labels_and_assigns_either_way(ratings):
    code = build(read_ratings(ratings)).pairs
    text = build(read_ratings(ratings), labels="text", assignment="random").pairs
    counts, liked = dict(code["stratum"].value_counts().rows()), (ratings["rating"] > 3).sum()
    assert (counts["never_buyer"], counts["never_taker"], counts["coupon_taker"]) == (
        2400,
        2400,
        6000 - liked,
    )
    assert counts["always_buyer"] == liked // 2
    assert code.select("user", "item").is_unique().all()
    assert ((code["stratum"] == "coupon_buyer") == (text["stratum"] == "always_buyer")).all()
    generous = (
        ratings.group_by("user")
        .agg(pl.col("rating").mean())
        .with_columns(user=pl.col("user").cast(pl.String).rank().cast(pl.Int64) - 1)
    )
    scores = dict(code.join(generous, "user").group_by("stratum").agg(pl.col("rating").mean()).rows())
    assert scores["coupon_buyer"] > scores["always_buyer"]
    for pairs, (low, high) in ((code, (0.2, 1)), (text, (-0.06, 0.06))):
        treated = dict(pairs.group_by("stratum").agg(pl.col("treated").mean()).rows())
        assert low < treated["coupon_buyer"] - treated["coupon_taker"] < high


def test_watch_ratios_are_sampled(ratings):
    pairs = build(read_ratings(ratings.with_columns(pl.col("rating") / 5.1)), assignment="random").pairs
    assert len(pairs) == pytest.approx(1.8 * 0.2 * 6000, rel=0.1)


@needs.torch
def test_the_command_writes_every_table_and_figure(ratings, command, tmp_path):
    ratings.write_csv(tmp_path / "ratings.csv")
    words = "--assignment", "random", "--preset", "default", "--out", tmp_path / "out", "--json"
    tables = command("reproduce", tmp_path / "ratings.csv", *words).json
    assert {path.stem for path in (tmp_path / "out").iterdir()} == {"index", *tables}
    assert (tmp_path / "out/index.html").read_text().count("<svg") == 8
    cash = {row["method"]: row for row in tables["table4-cash"]}
    assert cash["CF-MTL"]["reward"] == pytest.approx(
        cash["CF-MTL"]["positive"] - 0.4 * cash["CF-MTL"]["negative"]
    )
    assert cash["CF-MTL"]["reward"] > cash["Naive"]["reward"]
    ablations = [row["coupon"] for row in tables["table5-6-ablations"]]
    assert ablations[0] == min(ablations)
    assert [sum(list(row.values())[1:]) for row in tables["table7-8-confusion"]] == pytest.approx([1] * 5)
    assert len(tables["figure5-6-groups"]) == 4


def test_the_shared_rating_files_are_read(data):
    assert len(read_ratings(data / "ml-100k-u.data")) == 100_000
    assert read_ratings(data / "kuairec-sample.txt")["rating"].median() == pytest.approx(0.8, abs=0.2)
    assert (
        tl.Campaign(
            data / "criteo-sample.csv", treatment="treatment", engagement="exposure", outcome="conversion"
        ).arms.control
        == "0"
    )
