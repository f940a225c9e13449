"""Valid simulated logs of many kinds, for Hypothesis to draw."""

import datetime as dt
from dataclasses import dataclass

import numpy as np
import polars as pl
from hypothesis import HealthCheck, Phase, given, settings, strategies as st
from scipy.special import expit

import truelift as tl

LABELS = np.array(["north", "south", "east", "west"])
# How a hidden trait, which is standard normal, shows as a column.
KINDS = {
    "number": lambda trait: np.exp(3 + trait / 2).round(2),
    "whole": lambda trait: np.exp(1 + trait).astype(int),
    "label": lambda trait: LABELS[np.digitize(trait, [-0.7, 0, 0.7])],
    "flag": lambda trait: trait > 0.2,
    "date": lambda trait: np.datetime64(dt.date(2025, 1, 1)) + (100 * trait).astype(int),
}


@dataclass(frozen=True)
class Case:
    """A random test on `rows` people, and as many again to choose from."""

    seed: int
    rows: int
    kinds: tuple[str, ...]
    blanks: float
    offers: int
    engagement: bool
    ids: bool
    revenue: bool

    @property
    def features(self):
        return [f"{kind}{place}" for place, kind in enumerate(self.kinds)]

    @property
    def arms(self):
        return ["none", *(f"offer{number + 1}" for number in range(self.offers))]

    @property
    def roles(self):
        optional = {"engagement": "engaged", "revenue": "paid"}
        named = {role: column for role, column in optional.items() if getattr(self, role)}
        return {"treatment": "arm", "outcome": "bought", **named, **({"id": "person"} if self.ids else {})}

    def tables(self):
        """The log and the audience. The first feature drives buying, and the last the offer's effect."""
        rng, n = np.random.default_rng(self.seed), 2 * self.rows
        traits = rng.normal(size=(len(self.kinds), n))
        people = pl.DataFrame(
            pl.Series(name, KINDS[kind](trait)).scatter(np.flatnonzero(rng.random(n) < self.blanks), None)
            for name, kind, trait in zip(self.features, self.kinds, traits, strict=True)
        )
        if self.ids:
            people = people.with_columns(person=pl.Series([f"P{number}" for number in rng.permutation(n)]))
        arm = rng.integers(0, 1 + self.offers, n)
        engaged = (arm > 0) & (rng.random(n) < (0.6 if self.engagement else 1))
        bought = (rng.random(n) < expit(traits[0] - 1.2)) | engaged & (
            rng.random(n) < expit(1.5 * traits[-1] - 0.5)
        )
        paid = bought * rng.lognormal(3, 0.4, n).round(2)
        happened = {"arm": np.array(self.arms)[arm], "engaged": engaged, "bought": bought, "paid": paid}
        log = people.with_columns(
            **{name: happened[name] for name in happened if name in self.roles.values()}
        )
        return log[: self.rows], people[self.rows :]

    def coupon(self, unit=1, offers=None):
        """With revenue, a share of the order. Later offers cost more."""
        costs = {offer: (3 + place) * unit for place, offer in enumerate(offers or self.arms[1:])}
        return tl.Coupon(margin="60%" if self.revenue else 12 * unit, cost=costs, send_cost=0.05 * unit)


def examples(count):
    """A failing case is a few settings and a seed, so it needs no shrinking."""
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=[HealthCheck.too_slow],
    )


CASES = st.builds(
    Case,
    seed=st.integers(0, 2**32),
    rows=st.integers(400, 1000),
    kinds=st.lists(st.sampled_from(list(KINDS)), min_size=2, max_size=6).map(tuple),
    blanks=st.sampled_from([0, 0.1]),
    offers=st.integers(1, 3),
    engagement=st.booleans(),
    ids=st.booleans(),
    revenue=st.booleans(),
)


def draw(count):
    """Cases for several tests to share, and so share a fit. The most varied come first."""
    drawn, chosen, seen = [], [], set()

    @examples(10 * count)
    @given(CASES)
    def collect(case):
        drawn.append(case)

    def traits(case):
        return {*case.kinds, *vars(case).items()}

    collect()
    for _ in range(count):
        chosen.append(max(drawn, key=lambda case: len(traits(case) - seen)))
        seen |= traits(chosen[-1])
    return chosen
