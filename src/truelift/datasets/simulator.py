"""A family of simulated campaigns whose true cells are known for every row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl
from scipy.special import expit, logit, ndtr

from truelift.arrays import Array
from truelift.five_strata import Chances

Shape = Literal["linear", "waves", "bumps", "trees", "segments", "ids"]


@dataclass(frozen=True)
class Scenario:
    """How a simulated campaign works.

    Attributes:
        rows: The log's rows.
        features: Its features, five or more. The first eight may drive behaviour.
        shape: How behaviour depends on them. Under `ids`, a `user` and an `item` take their place.
        mechanism: The offer multiplies the odds of a sale, adds to its chance, or cuts a price.
        skewed: Whether most features are long-tailed counts.
        offers: How many are tested. Later ones are larger.
        engagement: Whether an offer must be taken up. If not, the log has no `engaged`.
        treated: About what share is sent an offer.
        confounding: How strongly the features decide who. 0 is a random test.
        buy_rate: About what share buys unsent.
        take_rate: About what share takes an offer up.
        effect: Scales the sales that an offer wins.
        reminder: The share of those who ignore the offer that it sells to. It breaks the five strata.
        annoyance: The share of sales that it loses among the three in ten who mind it. So does this.

    Examples:
        >>> from truelift.datasets.simulator import Scenario
        >>> Scenario(rows=5000, offers=2).shape
        'waves'
    """

    rows: int = 20_000
    features: int = 12
    shape: Shape = "waves"
    mechanism: Literal["odds", "additive", "price"] = "odds"
    skewed: bool = False
    offers: int = 1
    engagement: bool = True
    treated: float = 0.5
    confounding: float = 0.0
    buy_rate: float = 0.1
    take_rate: float = 0.25
    effect: float = 1.0
    reminder: float = 0.0
    annoyance: float = 0.0


@dataclass(frozen=True)
class Simulation:
    """A log, an audience from the same population, and the true cells of each."""

    log: pl.DataFrame
    audience: pl.DataFrame
    log_truth: Chances
    audience_truth: Chances
    propensity: Array


def simulate(scenario: Scenario, *, seed: int = 0, audience: int = 20_000) -> Simulation:
    """Run a campaign. The log's roles are `arm` (control `none`), `engaged` and `bought`.

    Args:
        scenario: How the campaign works.
        seed: Sets every draw, and how behaviour depends on the features.
        audience: The rows to choose from next.

    Returns:
        `log` and `audience` as polars tables, with the true chances in `log_truth` and `audience_truth`.

    Examples:
        >>> from truelift.datasets.simulator import Scenario, simulate
        >>> simulate(Scenario(rows=1000, features=5), audience=200).log.columns
        ['x0', 'x1', 'x2', 'x3', 'x4', 'arm', 'engaged', 'bought']
    """
    rng = np.random.default_rng(seed)
    rows = scenario.rows
    drivers, table = population(rng, scenario, rows + audience)
    intent, *traits, rule = (trait(rng, scenario.shape, drivers) for _ in range(6))
    truth = _behaviour(scenario, intent, np.array(traits), price=drivers[:, 0])
    sent = expit(logit(scenario.treated) + scenario.confounding * (0.6 * intent + 0.6 * rule))
    sent = sent[:rows].clip(min(0.05, scenario.treated), max(0.95, scenario.treated))
    propensity = np.column_stack([1 - sent, *[sent / scenario.offers] * scenario.offers])
    arm = draw(rng, propensity)
    engaged, bought = observe(rng, truth[:rows], arm)
    labels = np.array(["none", *(f"offer{a + 1}" for a in range(scenario.offers))])
    log = table[:rows].with_columns(arm=labels[arm], engaged=engaged, bought=bought)
    if not scenario.engagement:
        log = log.drop("engaged")
    return Simulation(log, table[rows:], truth[:rows], truth[rows:], propensity)


def draw(rng: np.random.Generator, chances: Array) -> Array:
    """One column for each row; past the last column with whatever chance is left."""
    return (rng.random((len(chances), 1)) >= chances.cumsum(axis=1)).sum(axis=1)


def observe(rng: np.random.Generator, truth: Chances, arm: Array) -> tuple[Array, Array]:
    """Whether each row engages and buys in its arm, where 0 is the control."""
    assigned = np.arange(len(arm)), arm - 1
    treated = np.column_stack([truth.p01[assigned], truth.p10[assigned], truth.p11[assigned]])
    cell = draw(rng, np.where(arm[:, None] > 0, treated, truth.mu0 * [1, 0, 0]))
    return np.isin(cell, (1, 2)).astype(np.int8), np.isin(cell, (0, 2)).astype(np.int8)


def population(rng: np.random.Generator, s: Scenario, n: int) -> tuple[Array, pl.DataFrame]:
    """What drives behaviour, and the table in which an analyst sees it."""
    if s.shape == "ids":
        counts = {"user": s.rows // 60, "item": s.rows // 300}
        ids = {name: (count * rng.random(n) ** 2).astype(int) for name, count in counts.items()}
        return np.column_stack(list(ids.values())), pl.DataFrame(ids)
    x = rng.standard_normal((n, s.features), dtype=np.float32)
    x[:, 1:] = 0.95 * x[:, 1:] + 0.3 * x[:, :-1]
    x[:, 1:3] = np.digitize(x[:, 1:3], [-0.5, 0.6]) - 1
    columns: dict[str, Array] = {f"x{j}": x[:, j].copy() for j in range(s.features)}
    if s.skewed:
        for j in range(3, s.features):
            columns[f"x{j}"] = rng.poisson(np.exp(0.5 + 1.3 * x[:, j]))
            logged = np.log1p(columns[f"x{j}"])
            x[:, j] = (logged - logged.mean()) / logged.std()
    columns["x0"] = np.exp(3 + 0.5 * x[:, 0]).round(2)
    columns["x1"] = np.array(["store", "web", "app"])[x[:, 1].astype(int) + 1]
    columns["x4"] = np.where(rng.random(n) < 0.05, np.nan, columns["x4"])
    return x[:, :8].astype(float), pl.DataFrame(columns, nan_to_null=True)


def trait(rng: np.random.Generator, shape: Shape, x: Array) -> Array:
    """A random function of the drivers, standardised."""
    if shape == "ids":
        user, item = (rng.normal(size=(ids.max() + 1, 5))[ids] for ids in x.T)
        value = user[:, 0] + 0.7 * item[:, 0] + 0.35 * (user[:, 1:] * item[:, 1:]).sum(axis=1)
    elif shape == "segments":
        value = rng.normal(size=(3, 3))[x[:, 1].astype(int), x[:, 2].astype(int)] + 0.3 * x[:, 3]
    else:
        used = x[:, rng.choice(x.shape[1], 4, replace=False)]
        value = used @ rng.normal(size=4)
        if shape == "waves":
            waves = np.sin(used * rng.uniform(0.5, 1.6, 4) + rng.uniform(0, 6.3, 4))
            value = 0.25 * value + waves @ rng.normal(size=4) + waves[:, 0] * waves[:, 1]
        elif shape == "bumps":
            near = [np.exp(-((used - at) ** 2).sum(axis=1) / 5) for at in rng.normal(size=(5, 4))]
            value = rng.normal(size=5) @ np.array(near)
        elif shape == "trees":
            value = sum(_random_tree(rng, used) for _ in range(3))
    return (value - value.mean()) / value.std()


def _random_tree(rng: np.random.Generator, x: Array) -> Array:
    root, left, right = (x[:, j] > rng.uniform(-0.9, 0.9) for j in rng.choice(x.shape[1], 3))
    return rng.normal(size=4)[np.where(root, 2 + right, left)]


def _behaviour(s: Scenario, intent: Array, traits: Array, price: Array) -> Chances:
    """Each row's true cells. Later offers are larger: more people take them, and more are won."""
    thrift, response, mood, taste = traits[:, :, None]
    intent, price = intent[:, None], price[:, None]
    size = 1 + 0.5 * np.arange(s.offers)
    response = response + 0.4 * taste * np.linspace(-1, 1, s.offers) * (s.offers > 1)
    takes = logit(s.take_rate) - 0.3 + 0.8 * thrift + 0.4 * np.log(size)
    if s.mechanism == "additive":
        mu0 = 2 * s.buy_rate * ndtr(intent)
        won = s.effect * size * (0.12 + 0.1 * response).clip(0, 0.5)
    elif s.mechanism == "price":
        surplus = logit(s.buy_rate) / 1.7 - 0.3 + 0.55 * intent - 0.35 * price
        cut = s.effect * size * (0.2 + 0.6 * (price > 0.2)) * (0.4 + 1.2 * ndtr(response))
        mu0 = ndtr(surplus)
        won = (ndtr(surplus + cut) - mu0) / (1 - mu0)
    else:
        base = logit(s.buy_rate) - 0.35 + intent
        mu0 = expit(base)
        won = (expit(base + s.effect * size * np.exp(0.55 * response).clip(max=3)) - mu0) / (1 - mu0)
    buyers_take, others_take = expit(takes + 0.6 + 0.3 * taste), expit(takes)
    if not s.engagement:
        buyers_take = others_take = np.ones_like(takes)
    kept = mu0 * (1 - s.annoyance * (mood > 0.5))
    won, reminded = won.clip(max=0.95), s.reminder * 2 * ndtr(mood)
    return Chances(
        mu0,
        p01=kept * (1 - buyers_take) + (1 - mu0) * (1 - others_take) * reminded,
        p10=(1 - mu0) * others_take * (1 - won),
        p11=kept * buyers_take + (1 - mu0) * others_take * won,
    )
