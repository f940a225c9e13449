"""The default model for a log of users and items: the regression and a network, stacked.

The regression is the better where ids have few rows or weak tastes. A network learns one vector for each
user and item from all that the log shows, including who was sent the offer, and is the better where the
rows are many. It predicts each arm freely, so it does not need the five strata to hold.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Features
from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.five_strata import Chances
from truelift.hashing import uniform
from truelift.means import YES_OR_NO, Means
from truelift.models.engine.averaging import stacking_weights
from truelift.models.engine.priors import EFFORTS
from truelift.models.folds import in_chunks
from truelift.models.model import Predictor
from truelift.models.neural import gradients
from truelift.models.neural.methods import ArmNetworks
from truelift.models.neural.variational import LEAST_ROWS, Trainer
from truelift.models.response import Response

TRIAL_ROWS, CHECKED_SHARE = 120_000, 0.2  # The most rows of the trial, and the part held out.
STACKING_PRIOR = (2.0, 2.0)  # Dirichlet counts for the regression and the network.
# A model with a smaller share adds too little for the time of its fit. The regression takes the longer.
LEAST_NETWORK_SHARE, LEAST_REGRESSION_SHARE = 0.2, 0.35
# Chosen on the held-out loss of MovieLens-1M's training rows.
EMBEDDING, HIDDEN = 24, (32, 32)
EPOCHS, TRIAL_EPOCHS = 20, 8


@dataclass(frozen=True)
class Blend:
    """A weighted mean of the `members`' predictions."""

    members: list[Predictor]
    weights: Array

    def predict(self, x: Features) -> Means:
        parts = [w * member.predict(x).values for w, member in zip(self.weights, self.members, strict=True)]
        return Means(YES_OR_NO, sum(parts[1:], parts[0]))


def learn_paired(rows: Rows, layout: Layout, rng: np.random.Generator) -> Predictor:
    """A trial on some of these rows weights the two models, and those that earn a place learn from all."""
    share = _network_share(rows, layout, rng) if len(rows) >= LEAST_ROWS else 0
    if 1 - share < LEAST_REGRESSION_SHARE:
        return _network(rows, layout, EPOCHS, rng)
    regression = Response.learn(rows, layout, rng, EFFORTS["normal"])
    if share < LEAST_NETWORK_SHARE:
        return regression
    return Blend([regression, _network(rows, layout, EPOCHS, rng)], np.array([1 - share, share]))


def _network_share(rows: Rows, layout: Layout, rng: np.random.Generator) -> float:
    """The trial takes whole users, so that each has as many rows as in the log."""
    user = rows.x.ids[:, -2]
    turn = np.where(user > 0, rng.random(user.max() + 1)[user], rng.random(len(rows)))
    rows = rows[np.sort(turn.argsort(kind="stable")[:TRIAL_ROWS])]
    unit = rows.cluster if layout.roles.cluster else rows.key
    checked = uniform(unit, layout.seed, "inner") < CHECKED_SHARE
    fitting, checking = rows[~checked], rows[checked]
    members = Response.learn(fitting, layout, rng), _network(fitting, layout, TRIAL_EPOCHS, rng)
    likelihoods = np.array([_likelihood(member, checking) for member in members])
    return stacking_weights(likelihoods, np.array(True), checking.weight, STACKING_PRIOR)[1]


def _likelihood(member: Predictor, rows: Rows) -> Array:
    """The chance of what each row did, in its own arm."""
    p = Chances.of(Means(YES_OR_NO, in_chunks(lambda x: member.predict(x).values, rows.x)))
    unsent = np.hstack([1 - p.mu0, p.mu0, np.zeros((len(p), 2))])
    sent = np.stack([1 - p.p01 - p.engagement, p.p01, p.p10, p.p11], axis=2).reshape(len(p), -1)
    return np.hstack([unsent, sent])[np.arange(len(p)), rows.cell]


def _network(rows: Rows, layout: Layout, epochs: int, rng: np.random.Generator) -> ArmNetworks:
    """It learns the propensity too, which informs the vectors and is then dropped."""
    offers, engagement = len(layout.arms.offers), bool(layout.roles.engagement)
    train = Trainer(EMBEDDING, HIDDEN, 3 + 5 * offers, gradients.by_arm(offers), epochs)
    fit = train(layout.encoder, rows, rng)
    return ArmNetworks(replace(fit, network=fit.network.from_output(1 + offers)), offers, engagement)
