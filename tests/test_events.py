import datetime as dt

import numpy as np
import polars as pl
import pytest

import truelift as tl

ASSIGNMENTS = """user;arm;since;score
007;ad;01.03.2026 10:00;1,5
b;ad;01.03.2026 10:00;2
b;control;02.03.2026 10:00;2
c;control;01.03.2026 10:00;3
d;control;01.03.2026 10:00;4
e;ad;18.03.2026 10:00;5
f;ad;01.03.2026 10:00;6
"""
EVENTS = """user,type,at,amount
007,Impression,2026-03-01T09:00:00Z,
007,click,2026-03-01T09:30:00Z,
007,click,2026-03-01T10:30:00+01:00,
007,purchase,2026-03-02T00:00:00Z,10
007,purchase,2026-03-03T00:00:00Z,5
b,purchase,2026-03-01T08:59:59Z,7
b,scroll,2026-03-02T00:00:00Z,
c,purchase,2026-03-08T08:59:59Z,20
d,purchase,2026-03-08T09:00:00Z,30
e,purchase,2026-03-19T00:00:00Z,40
f,purchase,2026-03-02T00:00:00Z,50
f,click,2026-03-03T00:00:00Z,
7,click,2026-03-20T00:00:00Z,
"""
COLUMNS = {"id": "user", "treatment": "arm", "assigned_at": "since", "time": "at", "window": "7d"}


@pytest.fixture
def files(tmp_path):
    (tmp_path / "arms.csv").write_text(ASSIGNMENTS)
    (tmp_path / "events.csv").write_text(EVENTS)
    return tmp_path / "arms.csv", tmp_path / "events.csv"


def test_each_awkward_event_is_handled_and_counted(files, command, tmp_path):
    words = [word for name, value in COLUMNS.items() for word in (f"--{name.replace('_', '-')}", value)]
    words += [
        "--event",
        "type",
        "--value",
        "amount",
        "--timezone",
        "Europe/Berlin",
        "--out",
        tmp_path / "log.csv",
    ]
    found = command("prepare", *files, *words, "--json").json
    log = pl.read_csv(tmp_path / "log.csv")
    assert log.drop("since").rows() == [
        ("007", "ad", 1.5, 1, 1, 15),
        ("b", "ad", 2, 0, 0, 0),
        ("c", "control", 3, 0, 1, 20),
        ("d", "control", 4, 0, 0, 0),
        ("f", "ad", 6, 0, 1, 50),
    ]
    assert found["counts"] == dict.fromkeys(found["counts"], 1) | {
        "assignments": 7,
        "events": 13,
        "events_used": 7,
        "controls_who_engaged": 0,
    }
    assert list(found["groups"]["ad"].values())[:6] == [1, 1, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"timezone": None}, "`timezone`"),
        ({"timezone": "Mars"}, "unknown"),
        ({"window": "90d"}, "No window"),
        ({"window": "soon"}, "such as 7d"),
        ({"labels": {"conversion": "signup"}}, "No event is a conversion"),
        ({"event": None}, "--event"),
    ],
)
def test_what_cannot_be_guessed_is_refused(files, changes, message):
    with pytest.raises(tl.InputError, match=message):
        tl.prepare(*files, **COLUMNS | {"event": "type", "timezone": "UTC"} | changes)


def test_two_arms_at_once_are_refused(files):
    files[0].write_text(ASSIGNMENTS + "c;ad;01.03.2026 10:00;3\n")
    with pytest.raises(tl.InputError, match="'c' went into two arms"):
        tl.prepare(*files, **COLUMNS, event="type", timezone="UTC")


def test_unequal_arms_and_late_starters_do_not_bias_the_free_rider_share():
    rng, n, day = np.random.default_rng(0), 60_000, 86_400
    start, shown = 1_770_000_000 + rng.integers(0, 20 * day, n), rng.random(n) < 0.8
    stratum = rng.choice(5, n, p=[0.6, 0.1, 0.05, 0.1, 0.15])
    people = pl.DataFrame({"user": np.arange(n) // 3, "ad": np.arange(n) % 3, "arm": shown, "since": start})
    end = start.max()

    def events(happens, delay):
        return people.select("user", "ad", at=(pl.col("since") + delay) * 1000).filter(
            happens & (start + delay <= end)
        )

    sources = {
        "click": events(shown & (stratum > 1), rng.integers(0, day, n)),
        "conversion": events(
            np.isin(stratum, (1, 4)) | (shown & (stratum == 3)), rng.integers(day, 7 * day, n)
        ),
    }
    prepared = tl.prepare(
        people.to_pandas(), sources, **COLUMNS, item="ad", until=dt.datetime.fromtimestamp(end, dt.UTC)
    )
    assert prepared.free_rider_share("true") == pytest.approx(0.6, abs=0.04)
    assert prepared.log["converted"].mean() == pytest.approx(0.33, abs=0.01)


def till_log(word, lag=2):
    """Of 40 people sent a coupon, 20 order and 15 of those redeem, `lag` seconds later."""
    start = 1_770_000_000
    people = pl.DataFrame({"user": range(60), "arm": ["coupon"] * 40 + ["control"] * 20, "since": start})
    orders = pl.DataFrame({"user": [*range(20), 50], "type": "order", "at": start + 100})
    uses = pl.DataFrame({"user": range(15), "type": word, "at": start + 100 + lag})
    return people, pl.concat([orders, uses])


UNTIL = "2026-02-10T00:00:00Z"


@pytest.mark.parametrize("lag", [-2, 2])
@pytest.mark.parametrize(("word", "labels"), [("Redeemed", None), ("scan", {"redemption": "scan"})])
def test_a_redemption_engages_whichever_side_of_its_order_it_is_stamped(word, labels, lag):
    prepared = tl.prepare(*till_log(word, lag), **COLUMNS, event="type", labels=labels, until=UNTIL)
    assert prepared.log["engaged"].to_list() == [1] * 15 + [0] * 45


def test_clicks_that_mostly_follow_the_order_are_refused_with_a_way_on(command, tmp_path):
    people, events = till_log("scan")
    people.write_csv(tmp_path / "arms.csv")
    for kind in ("order", "scan"):
        events.filter(type=kind).write_csv(tmp_path / f"{kind}.csv")
    words = [word for name, value in COLUMNS.items() for word in (f"--{name.replace('_', '-')}", value)]
    words += ["--until", UNTIL, "--out", tmp_path / "log.csv"]

    def prepare(kind):
        tables = f"{kind}={tmp_path / 'scan.csv'}", f"conversion={tmp_path / 'order.csv'}"
        return command("prepare", tmp_path / "arms.csv", *tables, *words)

    refused = prepare("click")
    assert refused.status == 2
    assert "15 of the 15 rows" in refused.err and "redemption=FILE" in refused.err
    assert not (tmp_path / "log.csv").exists()
    assert prepare("redemption").status == 0
    assert pl.read_csv(tmp_path / "log.csv")["engaged"].sum() == 15


def test_an_engagement_that_never_happens_is_refused():
    with pytest.raises(tl.InputError, match="No event is of the kind 'click'"):
        tl.prepare(*till_log("redeemed"), **COLUMNS, event="type", engagement="click", until=UNTIL)
