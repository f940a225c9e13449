"""A simulated shop with believable columns, for the demo and the guide."""

from __future__ import annotations

import datetime as dt

import numpy as np
import polars as pl
from scipy.special import expit

from truelift.datasets.simulator import Simulation, observe
from truelift.five_strata import Chances


def shop(rows: int = 60_000, *, audience: int = 40_000, seed: int = 0) -> Simulation:
    """A coupon test on simulated customers, and the next audience.

    Regulars buy often and redeem whatever they are sent. Lapsed bargain hunters are the ones that a
    coupon wins. The roles are `group` (`coupon` or `holdout`), `redeemed`, `bought` and `customer`.

    Args:
        rows: The customers in the test.
        audience: The customers to choose from next.
        seed: Sets every draw.

    Returns:
        `log` and `audience` as polars tables, with the true chances in `log_truth` and `audience_truth`.

    Examples:
        >>> tl.shop(1000, audience=200).log.shape
        (1000, 13)
    """
    rng, n = np.random.default_rng(seed), rows + audience
    loyalty, thrift = rng.normal(size=(2, n))
    orders = rng.poisson(np.exp(0.9 + 0.7 * loyalty))
    idle = np.exp(3.9 - 0.6 * loyalty + 0.6 * rng.normal(size=n)).round().clip(1, 720)
    on_sale = expit(thrift - 0.6 + 0.5 * rng.normal(size=n)).round(2)
    channel = rng.choice(["email", "app", "web"], n, p=[0.45, 0.25, 0.3])
    member = rng.random(n) < expit(loyalty - 1)
    customers = pl.DataFrame(
        {
            "customer": [f"C{number:07d}" for number in rng.permutation(n)],
            "signed_up": np.datetime64(dt.date(2026, 6, 30)) - (idle + rng.integers(0, 1500, n)).astype(int),
            "orders_last_year": orders,
            "days_since_order": idle.astype(int),
            "average_basket": np.exp(3.9 + 0.4 * rng.normal(size=n) - 0.15 * thrift).round(2),
            "share_bought_on_sale": on_sale,
            "channel": channel,
            "region": rng.choice(["North", "South", "East", "West"], n),
            "member": member,
            "age": pl.Series(rng.integers(18, 80, n)).scatter(np.flatnonzero(rng.random(n) < 0.12), None),
        }
    )
    mu0 = expit(-1.1 + 0.75 * np.log1p(orders) - 0.5 * np.log(idle) + 0.5 * member)
    takes = -2.4 + 3 * on_sale + 0.7 * (channel == "app") - 0.4 * (channel == "web")
    keen, curious = expit(takes + 1.5), expit(takes)
    won = expit(-3.3 + 2.6 * on_sale + 1.4 * expit((idle - 60) / 15))
    tempted = (1 - mu0) * curious
    p01, p10, p11 = mu0 * (1 - keen), tempted * (1 - won), mu0 * keen + tempted * won
    truth = Chances(mu0[:, None], p01[:, None], p10[:, None], p11[:, None])
    sent = rng.random(rows) < 0.7
    redeemed, bought = observe(rng, truth[:rows], sent.astype(int))
    log = customers[:rows].with_columns(
        group=np.where(sent, "coupon", "holdout"), redeemed=redeemed, bought=bought
    )
    return Simulation(log, customers[rows:], truth[:rows], truth[rows:], np.tile([0.3, 0.7], (rows, 1)))
