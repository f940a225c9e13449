"""One row's decision, given what is left of each limit and of its person's cap."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from truelift.policy.experiment import Experiment
from truelift.policy.pacing import Pacer
from truelift.serving.weighing import Option, Weighed

_PLAINLY = 1e-9  # A worth that rounding could not have put on this side of zero.


@dataclass
class Person:
    """How many offers they were `sent`; and would have been if they followed the plan, or were explored.

    The last two do not depend on the draw. So a cap stops the holdout's rows from counting just when it would
    have stopped their sends, and each row's propensity is true.
    """

    sent: int = 0
    planned: int = 0
    seen: int = 0


class Admitted(NamedTuple):
    """The `offer` sent, from 1, or 0; and the row's `chances` of each of the menu's."""

    offer: int
    chances: list[float]


def best(row: Weighed, pacer: Pacer, now: float) -> tuple[float, Option | None, list[Option]]:
    """The most that an offer is worth at the present prices, the offer if that is worth sending, and all that
    fit."""
    fitting = [option for option in row.options if pacer.fits(option.uses, now)]
    if not fitting:
        return -float("inf"), None, fitting
    worth, _, option = max(
        (option.gain - pacer.charge(option.uses), -option.offer, option) for option in fitting
    )
    if pacer.until is None:  # The policy's own rule stands, with its ties, while its choice fits.
        own = next((option for option in fitting if option.offer == row.chosen), None)
        if own or not row.chosen:
            return worth, own, fitting
    return worth, option if worth > _PLAINLY else None, fitting


def admit(
    row: Weighed, pacer: Pacer, person: Person, cap: int | None, experiment: Experiment, now: float
) -> Admitted:
    """Decide, and count it in the `pacer` and the `person`."""
    _, planned, fitting = best(row, pacer, now)
    if fitting and experiment.explore and pacer.until is not None:
        # A row is open to exploration only so often that this takes at most half of what is left.
        affordable = min(pacer.affords(option.uses) for option in fitting)
        fitting = fitting if row.pick * 1024 % 1 < affordable / 2 / experiment.explore else []
    if cap:
        # Sends beyond the count of the person's own draw come only from an earlier experiment.
        spent = person.sent >= cap and person.sent > (
            person.seen if row.lot < experiment.explore else person.planned
        )
        planned = planned if person.planned < cap and not spent else None
        fitting = fitting if person.seen < cap and not spent else []
        person.planned, person.seen = person.planned + bool(planned), person.seen + bool(fitting)
    chances = [0.0] * experiment.offers
    for option in fitting:
        chances[option.offer - 1] = experiment.explore / len(fitting)
    if planned:
        chances[planned.offer - 1] += 1 - experiment.holdout - experiment.explore
    if row.lot < experiment.explore:
        sent = fitting[int(row.pick * len(fitting))] if fitting else None
    else:
        sent = planned if row.lot >= experiment.explore + experiment.holdout else None
    person.sent += bool(sent)
    possible = [option for option in row.options if option.gain > -1e29 or option is sent]
    pacer.record(
        [(option.gain, option.uses) for option in possible], possible.index(sent) if sent else None, now
    )
    return Admitted(sent.offer if sent else 0, chances)
