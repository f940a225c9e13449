"""The default model for a log of users and items: the regression or a network, as a trial decides.

The regression is the better where ids have few rows or weak tastes. A network learns one vector for each
user and item from all that the log shows, including who was sent the offer, and is the better where the
rows are many. It predicts each arm freely, so it does not need the five strata to hold.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from truelift.arrays import Array
from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.five_strata import Chances
from truelift.hashing import uniform
from truelift.models.engine.priors import EFFORTS
from truelift.models.folds import Predictor, predicted
from truelift.models.neural import gradients
from truelift.models.neural.methods import ArmNetworks
from truelift.models.neural.variational import LEAST_ROWS, Trainer
from truelift.models.response import Response

TRIAL_ROWS, CHECKED_SHARE = 120_000, 0.2  # The most rows of the trial, and the part held out.
MARGIN = 2.0  # In standard errors of the held-out loss. At an equal loss, the regression ranks better.
# Chosen on the held-out loss of MovieLens-1M's training rows.
EMBEDDING, HIDDEN = 24, (32, 32)
EPOCHS, TRIAL_EPOCHS = 20, 8


def learn_paired(rows: Rows, layout: Layout, rng: np.random.Generator) -> ArmNetworks | Response:
    """The two are tried on some of these rows, and the winner learns from all."""
    if len(rows) >= LEAST_ROWS and _network_wins(rows, layout, rng):
        return _network(rows, layout, EPOCHS, rng)
    return Response.learn(rows, layout, rng, EFFORTS["normal"])


def _network_wins(rows: Rows, layout: Layout, rng: np.random.Generator) -> bool:
    """The trial takes whole users, so that each has as many rows as in the log."""
    user = rows.x.ids[:, -2]
    turn = np.where(user > 0, rng.random(user.max() + 1)[user], rng.random(len(rows)))
    rows = rows[np.sort(turn.argsort(kind="stable")[:TRIAL_ROWS])]
    unit = rows.cluster if layout.roles.cluster else rows.key
    checked = uniform(unit, layout.seed, "inner") < CHECKED_SHARE
    if checked.all() or not checked.any():  # A few clusters may all fall on one side.
        return False
    fitting, checking = rows[~checked], rows[checked]
    regression = _log_likelihood(Response.learn(fitting, layout, rng), checking)
    network = _log_likelihood(_network(fitting, layout, TRIAL_EPOCHS, rng), checking)
    gain = checking.weight * (network - regression)
    return bool(gain.sum() > MARGIN * np.sqrt((gain**2).sum()))


def _log_likelihood(model: Predictor, rows: Rows) -> Array:
    """Of what each row did, in its own arm."""
    p = Chances.of(predicted(model, rows.x))
    unsent = np.hstack([1 - p.mu0, p.mu0, np.zeros((len(p), 2))])
    sent = np.stack([1 - p.p01 - p.engagement, p.p01, p.p10, p.p11], axis=2).reshape(len(p), -1)
    return np.log(np.hstack([unsent, sent])[np.arange(len(p)), rows.cell].clip(min=1e-6))


def _network(rows: Rows, layout: Layout, epochs: int, rng: np.random.Generator) -> ArmNetworks:
    """It learns the propensity too, which informs the vectors and is then dropped."""
    offers, engagement = len(layout.arms.offers), bool(layout.roles.engagement)
    train = Trainer(EMBEDDING, HIDDEN, 3 + 5 * offers, gradients.by_arm(offers), epochs)
    fit = train(layout.encoder, rows, rng)
    return ArmNetworks(replace(fit, network=fit.network.from_output(1 + offers)), offers, engagement)
