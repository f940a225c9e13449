"""Campaigns whose outcome is an amount or a count, or whose offer has a depth. A unit of outcome earns 1.

Half are simulated. In the rest a real column is the outcome with no offer, and hidden real facts decide who
takes the offer and whom it moves. Settings are chosen on `TUNING`; `UNSEEN` has other shapes and tables.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import expit, logit, ndtr

from truelift.arrays import Array
from truelift.datasets.simulator import Scenario, Shape, population, trait

AUDIENCE_ROWS = 30_000


@dataclass(frozen=True)
class World:
    """A log with `dose`, `y` and maybe `engaged`. The true `profit` of the audience at each of the `levels`,
    and the `best` scores that could be had, are shaped (rows, levels)."""

    log: pl.DataFrame
    audience: pl.DataFrame
    levels: Array
    profit: Array
    best: Array


@dataclass(frozen=True, kw_only=True)
class Case:
    """The offer takes its dose, as a share, off all that its user buys.

    Attributes:
        deepest: The greatest dose.
        levels: How many are tested. With 0 the dose is continuous, and plans choose among ten.
        curve: How the response grows with the dose: `concave`, `linear`, or a `threshold` for each person.
        mechanism: The offer adds in `proportion` to what a person buys, or adds an amount of its `own`.
        effect: What it adds at full depth, as a share of the mean outcome of those whom it moves.
    """

    rows: int
    deepest: float = 0.15
    levels: int = 1
    curve: str = "concave"
    mechanism: str = "proportion"
    effect: float = 0.3
    engagement: bool = True
    treated: float = 0.5
    budget: float = 0.4

    def doses(self, rng: np.random.Generator, sent: Array) -> tuple[Array, Array]:
        """The levels to plan with, and each row's dose."""
        levels = (self.deepest * np.arange(1, (self.levels or 10) + 1) / (self.levels or 10)).round(4)
        drawn = (
            rng.choice(levels, len(sent)) if self.levels else rng.uniform(levels[0], levels[-1], len(sent))
        )
        return levels, sent * drawn.round(4)

    def response(self, dose: Array, patience: Array) -> Array:
        """From 0 to about 1. `patience`, from 0 to 1, says how deep an offer must be to move a person."""
        depth = dose / self.deepest
        if self.curve == "threshold":
            at = 0.15 + 0.6 * patience
            return expit(8 * (depth - at)) - expit(-8 * at)
        return depth if self.curve == "linear" else -np.expm1(-depth * (4 - 2.5 * patience)) / 0.9

    def earned(self, scores: Array, profit: Array) -> float:
        """The true profit a row of sending each row's best level to the top of the scores."""
        best = scores.max(axis=1)
        top = np.lexsort((np.random.default_rng(0).random(len(best)), -best))[: int(self.budget * len(best))]
        top = top[best[top] > 0]
        return float(profit[top, scores.argmax(axis=1)[top]].sum() / len(best))

    def regret(self, scores: Array, world: World) -> float:
        return 1 - self.earned(scores, world.profit) / self.earned(world.best, world.profit)

    def logged(self, features: pl.DataFrame, dose: Array, engaged: Array, y: Array) -> pl.DataFrame:
        log = features[: self.rows].with_columns(dose=dose, engaged=engaged, y=y)
        return log if self.engagement else log.drop("engaged")

    def simulate(self, seed: int) -> World:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Simulated(Case):
    """`outcome` is `bought`, a `basket` for those who buy, `rides`, a `bill` that all pay, or a signed `net`.

    `spread` is that of the log of an amount. Keener buyers take the offer up more.
    """

    outcome: str
    shape: Shape = "waves"
    features: int = 12
    skewed: bool = False
    buy_rate: float = 0.15
    spread: float = 0.7
    refunds: float = 0.0
    confounding: float = 0.0

    def simulate(self, seed: int) -> World:
        rng, n = np.random.default_rng(seed), self.rows
        drivers, table = population(rng, Scenario(n, self.features, skewed=self.skewed), n + AUDIENCE_ROWS)
        intent, wealth, thrift, movable, patience = (
            trait(rng, self.shape, drivers)[:, None] for _ in range(5)
        )
        rare = self.outcome in ("bought", "basket")
        level = 2 * self.buy_rate * ndtr(intent) if rare else np.exp(0.5 * intent)
        size = 40 * np.exp(0.35 * wealth) if self.outcome == "basket" else np.ones_like(level)
        added = (
            self.effect
            * (level if self.mechanism == "proportion" else level.mean())
            * 2
            * ndtr(1.3 * movable)
        )

        def taking(dose: Array) -> Array:
            if not self.engagement:
                return np.ones_like(level) * (dose > 0)
            return expit(logit(0.3) + 0.8 * thrift + 0.7 * dose / self.deepest) * (dose > 0)

        sent = rng.random(n) < expit(logit(self.treated) + self.confounding * (intent + movable)[:n, 0] / 1.4)
        levels, dose = self.doses(rng, sent)
        k, gain = taking(levels), added * self.response(levels, ndtr(patience))
        profit = (
            size * (k * gain - levels * (level * k * (1 + 0.4 * (1 - k)) + k * gain)) * (1 - 2 * self.refunds)
        )

        own, reluctance = np.r_[dose, np.zeros(AUDIENCE_ROWS)][:, None], rng.random(level.shape)
        engaged = reluctance < taking(own)
        mean = level * (1 + 0.4 * (1 - 2 * reluctance)) + engaged * added * self.response(own, ndtr(patience))
        y = self._drawn(rng, mean[:n, 0], size[:n, 0]) * np.where(rng.random(n) < self.refunds, -1, 1)
        return World(self.logged(table, dose, engaged[:n, 0], y), table[n:], levels, profit[n:], profit[n:])

    def _drawn(self, rng: np.random.Generator, mean: Array, size: Array) -> Array:
        noise = rng.lognormal(-(self.spread**2) / 2, self.spread, len(mean))
        if self.outcome in ("bought", "basket"):
            bought = rng.random(len(mean)) < mean
            return bought * 1 if self.outcome == "bought" else (bought * size * noise).round(2)
        if self.outcome == "rides":
            return rng.poisson(mean * noise)
        return (mean * noise if self.outcome == "bill" else mean + rng.normal(0, 1.2, len(mean))).round(3)


@dataclass(frozen=True, kw_only=True)
class Real(Case):
    """`hidden` has pandas expressions for the outcome with no offer, who could take it, and whom it moves."""

    source: str
    features: str
    hidden: tuple[str, str, str]

    def simulate(self, seed: int) -> World:
        from real_family import best_attainable
        from real_tables import table

        rng, whole, n = np.random.default_rng(seed), table(self.source), self.rows
        people = whole.iloc[rng.permutation(len(whole))[: n + AUDIENCE_ROWS]]
        level, curious, movable = (
            np.nan_to_num(people.eval(fact).to_numpy(float))[:, None] for fact in self.hidden
        )
        binary, whole_numbers = np.isin(level, (0, 1)).all(), not (level % 1).any()
        level = level * (0.4 if binary else 1)
        added = self.effect * movable * (level if self.mechanism == "proportion" else level.mean())
        k, patience = (
            0.7 * (0.15 + 0.85 * curious) if self.engagement else np.ones_like(level),
            1 - curious * 0.7,
        )

        levels, dose = self.doses(rng, rng.random(n) < self.treated)
        gain = added * self.response(levels, patience)
        profit = k * (gain - levels * (level + gain))
        engaged = (rng.random(n) < k[:n, 0]) & (dose > 0)
        gain = engaged * added[:n, 0] * self.response(dose, patience[:n, 0])
        if binary:
            y = (rng.random(n) < level[:n, 0] + gain) * 1
        else:
            y = level[:n, 0] + (
                rng.poisson(gain) if whole_numbers else (gain * rng.gamma(2, 0.5, n)).round(3)
            )

        features = people.filter(regex=f"^(?:{self.features})$")
        features = features.astype(dict.fromkeys(features.select_dtypes(exclude="number"), "str"))
        frame, some = (
            pl.from_pandas(features),
            np.unique(np.linspace(0, len(levels) - 1, 5).round().astype(int)),
        )
        at_some = np.column_stack([best_attainable(features, profit[:, place])[n:] for place in some])
        between = np.array([np.interp(levels, levels[some], unit) for unit in np.eye(len(some))])
        return World(self.logged(frame, dose, engaged, y), frame[n:], levels, profit[n:], at_some @ between)


_HISTORY = {"source": "households", "features": "past_.*|last_.*"}
_MOTHERS = {
    "source": "wooldridge/labsup",
    "features": "age|agefstm|black|hispan|nonmomi|faminc|boy1st|boy2nd",
}
_PATIENTS = {
    "source": "Ecdat/DoctorContacts",
    "features": "lc|idp|lpi|fmde|physlim|ndisease|linc|lfam|educdec|age|sex",
}
_FILMS = {
    "source": "ggplot2movies/movies",
    "features": r"year|length|rating|r\d+|Action|Animation|Drama|Short",
}
_VOTERS = {
    "source": "stevedata/TV16",
    "features": "state|age|female|racef|famincr|ideo|religimp|prayerfreq|whiteadv",
}
_PHARMACY = {"source": "Ecdat/VietNamI", "features": "lnhhexp|age|sex|educ|injury|illdays|actdays|commune"}
_INSURED = {
    "source": "Ecdat/HI",
    "features": "education|race|hispanic|experience|kidslt6|kids618|husby|region|wght",
}
_EARNERS = {"source": "AER/CPS1988", "features": "education|experience|ethnicity|region|parttime"}
_DOCTORS = {"source": "COUNT/rwm5yr", "features": "hospvis|year|age|female|married|hhninc|educ|self"}
_CRASHES = {"source": "DAAG/nassCDS", "features": "dvcat|weight|frontal|sex|ageOFocc|yearacc|yearVeh|occRole"}
_DEPTH = {"deepest": 0.4, "treated": 0.8, "effect": 0.7, "budget": 0.6}
_OWN, _PLAIN = {"mechanism": "own"}, {"engagement": False}

TUNING = {
    "baskets": Simulated(rows=40_000, outcome="basket", effect=0.6, deepest=0.25),
    "heavy baskets": Simulated(rows=40_000, outcome="basket", shape="trees", spread=1.5, effect=0.6, **_OWN),
    "rides": Simulated(rows=20_000, outcome="rides", shape="bumps", deepest=0.2, **_PLAIN),
    "bills": Simulated(rows=15_000, outcome="bill", shape="trees", skewed=True, **_OWN),
    "net value": Simulated(rows=20_000, outcome="net", deepest=0.2, **_OWN, **_PLAIN),
    "groceries": Real(
        rows=25_000,
        hidden=("next_spend", "next_coupons > 0", "next_snacks > 0"),
        deepest=0.1,
        **_HISTORY,
        **_PLAIN,
    ),
    "beef": Real(
        rows=25_000, hidden=("next_beef", "next_late > 0", "next_bulk > 0"), effect=0.8, **_HISTORY, **_OWN
    ),
    "hours": Real(rows=18_000, hidden=("hours", "educ > 11", "kids > 2"), effect=0.5, **_MOTHERS),
    "visits": Real(
        rows=12_000,
        hidden=("mdu", "black == False", "health == 'excellent'"),
        effect=0.5,
        **_PATIENTS,
        **_OWN,
    ),
    "votes": Real(
        rows=25_000, hidden=("votes ** 0.5", "year > 1985", "Comedy == 1"), effect=0.5, **_FILMS, **_PLAIN
    ),
    "depth, five levels": Simulated(rows=40_000, outcome="bought", levels=5, **_DEPTH, **_OWN),
    "depth, thirty": Simulated(rows=40_000, outcome="bought", levels=30, shape="trees", **_DEPTH, **_PLAIN),
    "depth, rides": Simulated(
        rows=20_000, outcome="rides", levels=0, curve="threshold", shape="bumps", **_DEPTH
    ),
    "depth, groceries": Real(
        rows=25_000,
        levels=0,
        hidden=("next_spend", "next_coupons > 0", "next_snacks > 0"),
        **_HISTORY,
        **_DEPTH,
        **_PLAIN,
    ),
    "depth, voters": Real(
        rows=30_000,
        levels=8,
        hidden=("votetrump == 1", "collegeed == 1", "churchatd > 2"),
        **_VOTERS,
        **_DEPTH,
        **_OWN,
    ),
}
UNSEEN = {
    "rare baskets": Simulated(
        rows=60_000, outcome="basket", shape="bumps", buy_rate=0.04, effect=0.8, **_OWN, **_PLAIN
    ),
    "refunds": Simulated(
        rows=30_000, outcome="basket", shape="linear", refunds=0.04, buy_rate=0.25, effect=0.5
    ),
    "targeted rides": Simulated(
        rows=20_000, outcome="rides", shape="trees", confounding=0.8, features=30, **_OWN
    ),
    "heavy bills": Simulated(rows=30_000, outcome="bill", spread=1.3, deepest=0.2, **_PLAIN),
    "small net": Simulated(rows=4_000, outcome="net", shape="segments", effect=0.5, deepest=0.25),
    "pharmacy": Real(
        rows=16_000, hidden=("pharvis", "insurance == 0", "married == 1"), effect=0.8, **_PHARMACY, **_OWN
    ),
    "insured hours": Real(
        rows=13_000, hidden=("whrswk", "whi == 'yes'", "hhi == 'yes'"), **_INSURED, **_PLAIN
    ),
    "wages": Real(
        rows=15_000, hidden=("wage", "education > 11", "smsa == 'yes' & wage < 600"), effect=0.5, **_EARNERS
    ),
    "doctors": Real(
        rows=12_000, hidden=("docvis", "outwork == 0", "kids == 1"), effect=0.6, **_DOCTORS, **_OWN, **_PLAIN
    ),
    "basket lines": Real(
        rows=20_000,
        hidden=("next_lines", "next_saved > 10", "next_yogurt > 0"),
        deepest=0.05,
        **_HISTORY,
        **_OWN,
    ),
    "depth, three levels": Simulated(
        rows=30_000, outcome="bought", levels=3, shape="bumps", curve="threshold", **_DEPTH, **_OWN, **_PLAIN
    ),
    "depth, baskets": Simulated(rows=50_000, outcome="basket", levels=12, shape="linear", **_DEPTH),
    "depth, bills": Simulated(
        rows=15_000, outcome="bill", levels=0, shape="trees", **_DEPTH, **_OWN, **_PLAIN
    ),
    "depth, crashes": Real(
        rows=16_000,
        levels=30,
        hidden=("injSeverity > 2", "seatbelt == 'belted'", "deploy == 1"),
        **_CRASHES,
        **_DEPTH,
        **_OWN,
    ),
    "depth, pharmacy": Real(
        rows=16_000,
        levels=0,
        curve="linear",
        hidden=("pharvis", "insurance == 0", "married == 1"),
        **_PHARMACY,
        **_DEPTH,
        **_OWN,
    ),
}
