"""Small simulated logs with a known truth, for the tests of what must not be claimed."""

import numpy as np
import polars as pl
from scipy.special import expit

import truelift as tl

ROLES = {"treatment": "sent", "engagement": "used", "outcome": "bought", "id": "customer"}
NO_ID = ROLES | {"id": None}
FREE, COUPON, THIRD = tl.Coupon(margin=20), tl.Coupon(margin=20, cost=8), tl.Budget(share=0.3)
FAST = tl.Auto("fast")


def customers(n, seed=0):
    rng = np.random.default_rng([seed, n])
    return pl.DataFrame(
        {
            "customer": rng.choice(10**7, n, replace=False),
            "idle": rng.integers(1, 361, n),
            "basket": rng.lognormal(4, 0.6, n).round(2),
            "visits": rng.poisson(5, n),
            "channel": rng.choice(["web", "app", "store"], n),
        }
    )


def chances(people, effect=1.0, base=-1.8):
    """Of buying unsent, and the rise if sent. The offer wins back those who have been idle, online."""
    alone = expit(
        base + (180 - people["idle"].to_numpy()) / 150 + 0.4 * (np.log(people["basket"].to_numpy()) - 4)
    )
    lapsed = ((people["idle"] > 190) & (people["channel"] != "store")).to_numpy()
    return alone, effect * (0.02 + 0.25 * lapsed) * (1 - alone)


def responses(people, sent, seed=0, effect=1.0, base=-1.8):
    rng, (alone, rise) = np.random.default_rng([seed, 1]), chances(people, effect, base)
    keenness, habit = rng.random((2, len(people)))
    won = (keenness >= alone) & (keenness < alone + rise)
    used = sent & (won | (habit < np.where(keenness < alone, 0.6, 0.1)))
    return people.with_columns(sent=sent * 1, used=used * 1, bought=((keenness < alone) | (sent & won)) * 1)


def shop_log(n, seed=0, effect=1.0, treated=0.5, base=-1.8):
    sent = np.random.default_rng([seed, 2]).random(n) < treated
    return responses(customers(n, seed), sent, seed, effect, base)


def true_profit(people, cost=0.0, effect=1.0, base=-1.8):
    alone, rise = chances(people, effect, base)
    return 20 * rise - cost * (0.6 * alone + rise)


def run(log, incentive=FREE, budget=None, audience=None, roles=ROLES, **more):
    return tl.run(tl.Campaign(log, **roles | more), incentive, budget, audience=audience, method=FAST)


def width(estimate):
    return estimate.high - estimate.low
