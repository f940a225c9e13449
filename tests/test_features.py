import datetime as dt

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import truelift as tl
from truelift.datasets.weekly import FIRST_MONDAY, WeeklyShop
from truelift.events import history
from truelift.tables import shards

START, HOUR, DAY = dt.datetime(2026, 1, 1), dt.timedelta(hours=1), dt.timedelta(days=1)
SETTINGS = {
    "id": "who",
    "time": "at",
    "as_of": "when",
    "value": "paid",
    "discount": "off",
    "category": "aisle",
}


def drawn(seed, rows=150, events=1500):
    """On a coarse grid of times, so that many events fall exactly on a row's time or a window's edge."""
    rng = np.random.default_rng(seed)

    def times(count):
        return [START + int(step) * 12 * HOUR for step in rng.integers(0, 240, count)]

    table = pl.DataFrame({"who": rng.integers(0, 40, rows), "when": times(rows)})
    orders = {
        "who": rng.integers(5, 50, events),
        "at": times(events),
        "paid": rng.normal(20, 15, events).round(2),
    }
    orders |= {
        "off": -1.0 * rng.integers(0, 2, events),
        "aisle": rng.choice(["Food", "food ", "toys"], events),
    }
    offers = pl.DataFrame({"who": rng.integers(0, 40, 300), "sent_at": times(300)}).unique(
        maintain_order=True
    )
    return table, pl.DataFrame(orders), offers.with_columns(arm=rng.choice(["mail", "none"], len(offers)))


def slowly(row, orders, offers):
    now = row["when"]
    past = [o for o in orders if o["who"] == row["who"] and o["at"] < now]
    sent = [
        o["sent_at"] for o in offers if o["who"] == row["who"] and o["sent_at"] < now and o["arm"] == "mail"
    ]
    week, month = ([o for o in past if o["at"] >= now - days * DAY] for days in (7, 30))
    return {
        "events": len(past),
        "events_7d": len(week),
        "events_trend_7d": len(week) - len(month) * 7 / 30,
        "days_since_last_event": min(((now - o["at"]) / DAY for o in past), default=None),
        "days_since_first_event": max(((now - o["at"]) / DAY for o in past), default=None),
        "total_value": sum(o["paid"] for o in past),
        "value_30d": sum(o["paid"] for o in month),
        "total_discount": -sum(o["off"] for o in past),
        "share_toys": np.mean([o["aisle"] == "toys" for o in past]) if past else None,
        "offers_30d": sum(at >= now - 30 * DAY for at in sent),
        "days_since_last_offer": min(((now - at) / DAY for at in sent), default=None),
        "responses": sum(any(at <= o["at"] < at + 7 * DAY for o in past) for at in sent),
    }


def featured(table, orders, offers):
    return tl.features(table, orders, **SETTINGS, past_offers=offers, assigned_at="sent_at", treatment="arm")


@pytest.mark.parametrize("in_blocks", [False, True])
def test_features_agree_with_a_slow_reference(in_blocks, monkeypatch):
    if in_blocks:
        monkeypatch.setattr(history, "BLOCK_ROWS", 50)
        monkeypatch.setattr(shards, "BATCH_ROWS", 40)
    table, orders, offers = drawn(0)
    found = featured(table, orders, offers)
    expected = pl.DataFrame(
        [slowly(row, orders.to_dicts(), offers.to_dicts()) for row in table.to_dicts()],
        infer_schema_length=None,
    )
    assert_frame_equal(found[table.columns], table)
    assert_frame_equal(found[expected.columns], expected, check_dtypes=False, abs_tol=1e-6)


def test_a_row_depends_on_nothing_later_and_on_no_other_row():
    table, orders, offers = drawn(1)
    now = START + 60 * DAY
    table = table.filter(pl.col("when") <= now)
    future = orders.with_columns(at=pl.lit(now), aisle=pl.lit("new"))
    before = featured(table, orders.filter(pl.col("at") < now), offers.filter(pl.col("sent_at") < now))
    assert_frame_equal(
        featured(table, pl.concat([future, orders.reverse()]), offers), before, check_exact=True
    )
    assert_frame_equal(featured(table[::3], orders, offers), before[::3], check_exact=True)


def test_an_order_with_only_a_date_counts_once_its_day_is_over():
    table = pl.DataFrame(
        {"who": ["7", "7.0", "007"], "when": ["2026-03-01 09:00", *["2026-03-02 00:00"] * 2]}
    )
    orders = pl.DataFrame({"who": [7], "at": ["2026-03-01"]})
    assert tl.features(table, orders, id="who", time="at", as_of="when")["events"].to_list() == [0, 1, 0]


def test_files_as_they_are_exported_give_the_same_features(tmp_path, command):
    table, orders, _ = drawn(2, events=12_000)
    table.with_columns(weight=1200.5).write_csv(
        tmp_path / "a.csv", separator=";", decimal_comma=True, datetime_format="%d.%m.%Y %H:%M"
    )
    orders.write_csv(tmp_path / "b.csv")
    words = [word for name, value in SETTINGS.items() for word in (f"--{name.replace('_', '-')}", value)]
    assert (
        command(
            "features", tmp_path / "a.csv", tmp_path / "b.csv", *words, "--out", tmp_path / "c.csv"
        ).status
        == 0
    )
    expected = tl.features(table.with_columns(weight=1200.5), orders, **SETTINGS)
    assert_frame_equal(
        pl.read_csv(tmp_path / "c.csv").drop("when"), expected.drop("when"), check_dtypes=False
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table, orders: (table.with_columns(events=1), orders), "already has 'events'"),
        (lambda table, orders: (table.with_columns(pl.col("who") + 99), orders), "write it alike"),
        (lambda table, orders: (table, orders.with_columns(aisle="paid")), "over 60 values"),
        (
            lambda table, orders: (table, orders.with_columns(pl.col("at").dt.replace_time_zone("UTC"))),
            "timezone",
        ),
    ],
)
def test_what_would_give_wrong_features_is_refused(change, message):
    with pytest.raises(tl.InputError, match=message):
        tl.features(*change(*drawn(3)[:2]), **SETTINGS)


def weekly(arms):
    """Sends on three Mondays. Everyone orders and redeems on the second Tuesday."""
    sends = [
        (who, arm, START + 7 * week * DAY) for who, its in enumerate(arms) for week, arm in enumerate(its)
    ]
    orders = pl.DataFrame({"who": range(len(arms)), "at": START + 8 * DAY + HOUR})
    roles = {"id": "who", "treatment": "sent", "assigned_at": "when", "time": "at", "until": "2026-02-01"}
    return (
        pl.DataFrame(sends, ["who", "sent", "when"], orient="row"),
        {"conversion": orders, "redemption": orders},
        roles,
    )


def test_overlapping_windows_share_a_purchase_only_if_arms_were_drawn_anew():
    sends, events, roles = weekly([(1, 0, 1), (1, 1, 0), (0, 1, 0)])
    log = tl.prepare(sends, events, window="14d", **roles).log
    assert log["converted"].to_list() == [1, 1, 0] * 3
    assert log["engaged"].to_list() == [1, 0, 0, 0, 1, 0, 0, 1, 0]
    sends, events, roles = weekly([(1, 1, 1), (0, 0, 0)])
    assert tl.prepare(sends, events, window="14d", **roles).log["converted"].to_list() == [0, 1, 0] * 2


def test_prepare_joins_customers_adds_features_and_follows_purchases_up():
    sends, events, roles = weekly([(1, 0, 1), (0, 1, 0)])
    customers = pl.DataFrame({"who": ["1", "0", "0"], "tier": ["gold", "tin", "tin"]})
    log = tl.prepare(
        sends, events, window="7d", follow_up="21d", customers=customers, features=True, **roles
    ).log
    assert log["tier"].to_list() == ["tin"] * 3 + ["gold"] * 3
    assert log["converted_later"].to_list() == [1, 0, None] * 2
    alone = tl.features(
        sends,
        events["conversion"],
        id="who",
        time="at",
        as_of="when",
        past_offers=sends,
        assigned_at="when",
        treatment="sent",
    )
    assert_frame_equal(log[alone.columns].drop("when"), alone.drop("when"))
    again = tl.prepare(log, events, window="7d", follow_up="14d", remeasure=True, **roles).log
    assert again["converted_later"].to_list() == [1, 0, 0] * 2
    with pytest.raises(tl.InputError, match="different rows for one 'who'"):
        tl.prepare(sends, events, window="7d", customers=customers.with_row_index(), **roles)


def test_an_order_with_only_a_date_belongs_to_that_days_send_and_a_refund_is_no_purchase():
    sends = pl.DataFrame(
        {"who": [1, 1, 2, 2], "sent": [0, 1, 1, 0], "when": ["2026-03-02 09:00", "2026-03-09 09:00"] * 2}
    )
    orders = pl.DataFrame(
        {"who": [1, 2, 2], "at": ["2026-03-09", "2026-03-03 10:00", "2026-03-11"], "paid": [40, 40, -20]}
    )
    roles = {"id": "who", "treatment": "sent", "assigned_at": "when", "time": "at", "value": "paid"}
    log = tl.prepare(
        sends, {"conversion": orders}, **roles, window="7d", follow_up="14d", until="2026-03-17"
    ).log
    assert log["converted", "revenue", "converted_later"].rows() == [
        (0, 0, 1),
        (1, 40, None),
        (1, 40, -0.5),
        (0, 0, None),
    ]
    assert tl.features(sends, orders, id="who", time="at", as_of="when")["events"].to_list() == [0, 0, 0, 1]


def test_an_export_that_starts_too_late_is_refused():
    shop = WeeklyShop(600)
    shop.test(3)
    roles = {
        "id": "customer",
        "treatment": "offer",
        "assigned_at": "sent_at",
        "time": "at",
        "window": "7d",
        "until": shop.monday,
    }
    log = tl.prepare(shop.assignments, {"conversion": shop.orders}, **roles).log
    for days, message in (8, "ended before the first conversion"), (4, "no conversion in these events"):
        recent = shop.orders.filter(pl.col("at") > FIRST_MONDAY + days * DAY)
        with pytest.raises(tl.InputError, match=message):
            tl.prepare(log, {"conversion": recent}, **roles, remeasure=True)
