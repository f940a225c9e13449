"""CF-MTL, from "Who Should Be Given Incentives?", and GCI, from "Estimating True Post-Click Conversion"."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import softmax

from truelift.arrays import Array
from truelift.encoding.features import Features
from truelift.encoding.layout import Layout
from truelift.encoding.rows import FOLDS, Rows
from truelift.feedback import InputError, progress
from truelift.five_strata import Chances
from truelift.means import Means
from truelift.models.folds import Predictor, seeded
from truelift.models.method import Method
from truelift.models.neural import gradients
from truelift.models.neural.settings import PAPER, FeatureNetwork, NetworkSettings
from truelift.models.neural.variational import LEAST_ROWS, Trainer
from truelift.threads import in_parallel

_IMPOSSIBLE = -100.0

# For CF-MTL with a posterior for each id.
_POSTERIOR_EPOCHS = 18
_LIKELIHOOD_WEIGHT = 1.5  # Of `L_p` and `L_s` together, at which their gradient is about a log likelihood's.


@dataclass(frozen=True)
class StrataNetwork:
    """CF-MTL's five strata for each offer."""

    network: FeatureNetwork
    offers: int
    engagement: bool

    def predict(self, x: Features) -> Means:
        logits = self.network(x)[:, self.offers + 1 :].reshape(len(x), self.offers, 5)
        if not self.engagement:
            logits[..., :2] = _IMPOSSIBLE
        _, never_taker, coupon_taker, coupon_buyer, always_buyer = softmax(logits, axis=-1).transpose(2, 0, 1)
        mu0 = (never_taker + always_buyer).mean(axis=1, keepdims=True)
        return Chances(mu0, never_taker, coupon_taker, coupon_buyer + always_buyer).means()


@dataclass(frozen=True)
class ArmNetworks:
    """GCI's classes in each arm, which are the joint outcomes themselves."""

    network: FeatureNetwork
    offers: int
    engagement: bool

    def predict(self, x: Features) -> Means:
        logits = self.network(x)
        treated = logits[:, 2:].reshape(len(x), self.offers, 4)
        if not self.engagement:
            treated[..., :2] = _IMPOSSIBLE
        return Chances(
            softmax(logits[:, :2], axis=-1)[:, 1:], *softmax(treated, axis=-1).transpose(2, 0, 1)[1:]
        ).means()


@dataclass(frozen=True, kw_only=True)
class _Neural(NetworkSettings, Method):
    predictor: ClassVar[type[StrataNetwork | ArmNetworks]]

    @abstractmethod
    def objective(self, offers: int) -> tuple[list[int], Any]:
        """The outputs of each head, and the loss."""

    def learn(self, rows: Rows, layout: Layout, rng: np.random.Generator) -> Predictor:
        return self._learn(rows, layout, [np.arange(len(rows))], rng, lambda _: None)[0]

    def learn_folds(self, rows: Rows, layout: Layout) -> list[Predictor]:
        members = [np.flatnonzero(rows.fold != fold) for fold in range(FOLDS)]
        with progress("Fitting", FOLDS) as step:
            return self._learn(rows, layout, members, seeded(layout.seed), step)

    def _learn(
        self,
        rows: Rows,
        layout: Layout,
        members: list[Array],
        rng: np.random.Generator,
        done: Callable[[int], None],
    ) -> list[Predictor]:
        offers, engagement = len(layout.arms.offers), bool(layout.roles.engagement)
        return [
            self.predictor(fit, offers, engagement) for fit in self._train(rows, layout, members, rng, done)
        ]

    def _train(
        self,
        rows: Rows,
        layout: Layout,
        members: list[Array],
        rng: np.random.Generator,
        done: Callable[[int], None],
    ) -> list[FeatureNetwork]:
        targets = np.column_stack([rows.arm, rows.engaged, rows.bought])
        objective = self.objective(len(layout.arms.offers))
        return self.networks(layout.encoder, rows.x, targets, rows.weight, members, *objective, rng, done)


@dataclass(frozen=True, kw_only=True)
class CFMTL(_Neural):
    """Counterfactual entire-space multi-task learning: the propensity and the five strata, trained together.

    It takes the settings of a network, and these. On a large log of users and items, it learns a posterior
    for each id on the CPU, in at most 18 epochs and with no use for `momentum` or `patience`. To train it as
    on other logs, give a `weight_decay` or name a GPU.

    Attributes:
        strata_weight: The paper's lambda, on the six terms together.
        term_weights: A weight for each term: the four treated cells, then `L001` and `L000`.
            Zeros give the paper's ablations.
        propensity_weight: On the propensity's own loss.
        propensity_loss: `log` or `squared`.
        propensity_floor: The least propensity used in the six terms.

    Examples:
        >>> tl.fit(campaign, tl.CFMTL(epochs=1)).method
        'cf-mtl'
    """

    strata_weight: float = 1.0
    term_weights: Sequence[float] = (1, 1, 1, 1, 1, 1)
    propensity_weight: float = 1.0
    propensity_loss: str = "log"
    propensity_floor: float = 0.0

    name: ClassVar[str] = "cf-mtl"
    predictor = StrataNetwork

    def __post_init__(self) -> None:
        super().__post_init__()
        weights = self.strata_weight, self.propensity_weight, *self.term_weights
        if len(self.term_weights) != 6 or min(weights) < 0 or self.propensity_loss not in ("log", "squared"):
            raise InputError(
                "Give six term weights, no weight below zero, and a propensity loss of log or squared."
            )

    @classmethod
    def paper(cls, **changes: Any) -> CFMTL:
        """The configuration of the authors' published code."""
        published: dict[str, Any] = {
            "term_weights": (5, 1, 1, 5, 5, 5),
            "propensity_weight": 0.5,
            "propensity_loss": "squared",
            "propensity_floor": 0.1,
        }
        return cls(**PAPER | published | changes)

    def objective(self, offers: int) -> tuple[list[int], Any]:
        from truelift.models.neural import losses

        weights = [self.strata_weight * weight for weight in self.term_weights]
        squared = self.propensity_loss == "squared"
        return [1 + 6 * offers], losses.entire_space(
            offers, weights, self.propensity_weight, squared, self.propensity_floor
        )

    def _train(
        self,
        rows: Rows,
        layout: Layout,
        members: list[Array],
        rng: np.random.Generator,
        done: Callable[[int], None],
    ) -> list[FeatureNetwork]:
        large = layout.encoder.paired and min(map(len, members)) >= LEAST_ROWS
        usual = self.hidden and self.weight_decay is None and self.propensity_loss == "log"
        if not (large and usual and not self.propensity_floor and self.device in ("auto", "cpu")):
            return super()._train(rows, layout, members, rng, done)
        offers, weights = len(layout.arms.offers), self.strata_weight * np.array(self.term_weights)
        scale = _LIKELIHOOD_WEIGHT / (self.propensity_weight + weights.mean() or 1)
        gradient = gradients.entire_space(offers, list(scale * weights), scale * self.propensity_weight)
        epochs = min(self.epochs, _POSTERIOR_EPOCHS)
        train = Trainer(
            self.embedding, self.hidden, 1 + 6 * offers, gradient, epochs, self.batch_size, self.learning_rate
        )

        def fit(task: tuple[Array, np.random.Generator]) -> FeatureNetwork:
            network = train(layout.encoder, rows[task[0]], task[1])
            done(1)
            return network

        return in_parallel(fit, zip(members, rng.spawn(len(members)), strict=True))


@dataclass(frozen=True, kw_only=True)
class GCI(_Neural):
    """Group-stratified counterfactual inference: user and item towers, then a network for each arm.

    It takes the settings of a network.

    Examples:
        >>> tl.fit(campaign, tl.GCI(epochs=1)).method
        'gci'
    """

    hidden: Sequence[int] = (32,)

    name: ClassVar[str] = "gci"
    join: ClassVar[str] = "towers"
    predictor = ArmNetworks

    def objective(self, offers: int) -> tuple[list[int], Any]:
        from truelift.models.neural import losses

        return [2, *[4] * offers], losses.by_arm(offers)
