"""The losses of the networks. A target is a row's arm, engagement and purchase, unless said otherwise."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from truelift.models.neural.training import Loss

_TINY = 1e-6


def _cross_entropy(chance: Tensor, happened: Tensor) -> Tensor:
    return -torch.log(torch.where(happened, chance, 1 - chance) + _TINY)


def entire_space(
    offers: int, weights: Sequence[float], propensity_weight: float, squared: bool, floor: float
) -> Loss:
    """CF-MTL's `L_p + L_s`. Outputs are the propensity's logits, then five strata for each offer.

    `weights` are those of the six terms of `L_s`, in the paper's order.
    """

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        # With the rows on the last axis, each step below is one long vector operation.
        outputs, (arm, c, y) = outputs.movedim(-1, 0).contiguous(), targets.movedim(-1, 0)
        g = outputs[: offers + 1].softmax(dim=0)
        arms = torch.arange(offers + 1, device=outputs.device)[:, None, None] == arm
        total = propensity_weight * (
            ((g - arms.float())[1:] ** 2).sum(0) if squared else -torch.log((g * arms).sum(0) + _TINY)
        )
        if floor:
            sent = g[1:].clamp(min=floor / offers)
            g = torch.cat([(1 - sent.sum(0, keepdim=True)).clamp(min=0), sent])
        f = outputs[offers + 1 :].unflatten(0, (offers, 5)).softmax(dim=1)
        f0000, f0011, f0100, f0101, f0111 = f.unbind(1)
        sent, unsent, c, y = arms[1:], arms[:1].expand(offers, -1, -1), c > 0, y > 0
        terms = [
            (f0000 * g[1:], sent & ~c & ~y),
            (f0011 * g[1:], sent & ~c & y),
            (f0100 * g[1:], sent & c & ~y),
            ((f0101 + f0111) * g[1:], sent & c & y),
            ((f0011 + f0111) * g[:1], unsent & y),
            ((f0000 + f0100 + f0101) * g[:1], unsent & ~y),
        ]
        for place, (weight, (chance, happened)) in enumerate(zip(weights, terms, strict=True)):
            if weight:  # Every offer's strata must explain the same controls.
                total = total + weight / (1 if place < 4 else offers) * _cross_entropy(chance, happened).sum(
                    0
                )
        return total

    return loss


def by_arm(offers: int) -> Loss:
    """GCI's equation 19: two classes for the control, then four for each offer. A row trains its own arm."""

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        arm, c, y = targets.long().unbind(-1)
        treated = outputs[..., 2:].unflatten(-1, (offers, 4)).log_softmax(-1).flatten(-2)
        logs = torch.cat([outputs[..., :2].log_softmax(-1), treated], -1)
        place = (4 * arm - 2).clamp(min=0) + 2 * c + y
        return -(logs * (torch.arange(logs.shape[-1], device=logs.device) == place[..., None])).sum(-1)

    return loss


def binary(outputs: Tensor, targets: Tensor) -> Tensor:
    """One yes-or-no target for each output."""
    return torch.nn.functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none").sum(-1)


def squared(outputs: Tensor, targets: Tensor) -> Tensor:
    """One number for each output."""
    return ((outputs - targets) ** 2).sum(-1)
