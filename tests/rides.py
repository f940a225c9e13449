"""A simulated taxi firm. Only its app's riders respond to an offer, and the new ones complain about it."""

import numpy as np
import polars as pl

ROLES = {"treatment": "offer", "engagement": "used", "outcome": "rides", "id": "rider"}
TAKE_UP, DEEPEST = 0.6, 6.0


def people(rows, seed=0):
    rng = np.random.default_rng([seed, 1])
    return pl.DataFrame(
        {
            "rider": seed * 10**6 + np.arange(rows),
            "usual": rng.gamma(4, 0.75, rows).round(2),
            "channel": rng.choice(["app", "phone"], rows),
            "months": rng.integers(0, 40, rows),
            "noise": rng.normal(size=rows).round(3),
        }
    )


def added(table, dose=DEEPEST):
    """The extra rides of one who uses the offer."""
    return 2.5 * (table["channel"] == "app").to_numpy() * np.sqrt(np.asarray(dose) / DEEPEST)


def complaints(table):
    return 0.01 + 0.12 * (table["months"] < 12).to_numpy()


def log(rows, doses=1, leak=0.0, seed=0):
    """With so many doses, or with 0 a continuous one. A `leak` is the share of controls who use the offer."""
    rng, table = np.random.default_rng([seed, 2]), people(rows, seed)
    depth = rng.integers(1, doses + 1, rows) * DEEPEST / doses if doses else rng.uniform(1, DEEPEST, rows)
    offer = depth.round(2) * (rng.random(rows) < (0.5 if doses == 1 else 0.75))
    used = rng.random(rows) < np.where(offer > 0, TAKE_UP, leak)
    rides = rng.poisson(table["usual"].to_numpy() + used * added(table, np.where(offer > 0, offer, DEEPEST)))
    return table.with_columns(
        offer=offer,
        used=used,
        rides=rides,
        fares=(rides * rng.lognormal(2.3, 0.4, rows)).round(2),
        complained=rng.random(rows) < 0.01 + (offer > 0) * complaints(table),
    )
