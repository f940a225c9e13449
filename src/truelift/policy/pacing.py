"""Limits kept one request at a time, with prices that follow the traffic.

The prices move by dual descent (Balseiro, Lu and Mirrokni, 2020, "Dual Mirror Descent for Online Allocation
Problems"): up when a request uses more than its share of what is left, and down when it uses less.
"""

from __future__ import annotations

import datetime as dt
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from truelift.feedback import InputError

Uses: TypeAlias = Mapping[str, float]
Moment: TypeAlias = float | dt.datetime

_DAY = 86_400
_MEMORY = 0.06  # The share of the campaign over which the rate of traffic is averaged.
_PATIENCE = (
    10.0  # Times the root of the sends left: how many sends' worth of excess moves a price by its own size.
)
_WARM = 150  # The sends of experience that a starting price is taken to be worth.
_AVERAGED = 2_000  # Options, over which the usual gain and uses are averaged.


def seconds(moment: Moment) -> float:
    return moment.timestamp() if isinstance(moment, dt.datetime) else float(moment)


@dataclass
class Pacer:
    """Spreads some limits over a span of time, so that they last and go to the best requests.

    Times are datetimes, or seconds since 1970. It is not safe to share between threads.

    Attributes:
        limits: The most of each total, by any names.
        until: When the campaign ends. Without it the prices stay as they are, and only the limits are kept.
        start: When it began. By default, at the first request.
        profile: The relative traffic in each equal part of a day, from midnight in UTC.
        prices: What a unit of each total costs now. They start at 0, or as given.
        used: How much of each has gone.
        learned: What it has seen of the traffic. Leave it out.

    Examples:
        >>> pacer = tl.Pacer({"spend": 5.0}, until=100)
        >>> [pacer.decide([(1.0, {"spend": 3.0})], now=second) for second in (0, 99)]
        [0, None]
        >>> pacer.correct({"spend": -3.0})  # The first was not redeemed after all.
        >>> pacer.used
        {'spend': 0.0}
    """

    limits: dict[str, float]
    until: Moment | None = None
    start: Moment | None = None
    profile: Sequence[float] = ()
    prices: dict[str, float] = field(default_factory=dict)
    used: dict[str, float] = field(default_factory=dict)
    learned: _Learned = field(default_factory=lambda: _Learned(), repr=False)

    def __post_init__(self) -> None:
        if len(self.profile) and not (
            all(0 <= part < math.inf for part in self.profile) and any(self.profile)
        ):
            raise InputError(
                "--profile is the traffic in each part of a day: numbers, zero or more, and not all 0."
            )
        self.until, self.start = (None if end is None else seconds(end) for end in (self.until, self.start))

    def decide(self, options: Sequence[tuple[float, Uses]], now: Moment | None = None) -> int | None:
        """Choose for one request, and count it.

        Args:
            options: For each offer, its expected profit and what it would use of each total.
            now: When it came. By default, the present.

        Returns:
            The place of the offer to send, or None.
        """
        now = time.time() if now is None else seconds(now)
        worths = [gain - self.charge(uses) if self.fits(uses, now) else 0.0 for gain, uses in options]
        best = max(range(len(options)), key=worths.__getitem__, default=None)
        chosen = best if best is not None and worths[best] > 0 else None
        self.record(options, chosen, now)
        return chosen

    def to_dict(self) -> dict[str, Any]:
        """All that it knows, for JSON. `from_dict` goes on from there."""
        return vars(self) | {"learned": vars(self.learned)}

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> Pacer:
        return cls(**{**state, "learned": _Learned(**state["learned"])})

    def charge(self, uses: Uses) -> float:
        """What these uses cost at the present prices."""
        return sum(price * uses.get(name, 0.0) for name, price in self.prices.items())

    def fits(self, uses: Uses, now: float) -> bool:
        """Whether the campaign is still on, and has room for these uses."""
        if self.until is not None and now > seconds(self.until):
            return False
        limits, used = self.limits, self.used
        return all(
            use <= 0 or used.get(name, 0.0) + use <= limits[name]
            for name, use in uses.items()
            if name in limits
        )

    def affords(self, uses: Uses) -> float:
        """The share of the requests to come that could each have these uses, if nothing else were sent."""
        if not (requests := self.learned.requests_left):
            return math.inf
        left = {
            name: self.limits[name] - self.used.get(name, 0.0)
            for name, use in uses.items()
            if use > 0 and name in self.limits
        }
        return min((room / uses[name] / requests for name, room in left.items()), default=math.inf)

    def correct(self, difference: Uses) -> None:
        """Add to the totals, as when a real spend takes the place of an expected one."""
        for name, use in difference.items():
            self.used[name] = self.used.get(name, 0.0) + use

    def record(self, options: Sequence[tuple[float, Uses]], chosen: int | None, now: float) -> None:
        """Count a request that was decided elsewhere, and move the prices."""
        uses = {} if chosen is None else options[chosen][1]
        if self.until is not None and now < seconds(self.until):
            if options:
                self.learned.see(*max(options, key=lambda option: option[0]))
            self.learned.see_units(uses)
            self.learned.requests_left = self._requests_left(now)
            self._descend(uses, self.learned.requests_left)
        self.correct(uses)

    def _descend(self, uses: Uses, requests_left: float) -> None:
        learned, priced = self.learned, max(1, sum(self.prices.get(name, 0.0) > 0 for name in self.limits))
        for name, limit in self.limits.items():
            if not (unit := learned.units.get(name)):
                continue
            sends_left, price = (limit - self.used.get(name, 0.0)) / unit, self.prices.get(name, 0.0)
            share = max(-1.0, min(1.0, sends_left / requests_left))
            learned.due[name] = learned.due.get(name, _WARM * bool(price)) + abs(share)
            # Steps are long at first, when the price may be far off, and at the end, when little can be made
            # up.
            # Prices that stand in for each other settle slowly, so they need longer steps too.
            patience = min(
                _PATIENCE * math.sqrt(abs(sends_left)), learned.due[name], abs(share) * requests_left / 1.5
            )
            patience = 4 + patience / min(priced, 2) ** 2
            excess = uses.get(name, 0.0) / unit - share
            self.prices[name] = max(0.0, price + max(learned.gain / unit, price / 2) * excess / patience)

    def _requests_left(self, now: float) -> float:
        """At the recent rate, over the traffic that the profile leaves."""
        self.start = now if self.start is None else self.start
        learned, start, end = self.learned, seconds(self.start), seconds(self.until or 0)
        if now > learned.last:
            first, last, here = self._exposure(start), self._exposure(end), self._exposure(now)
            passed = here - self._exposure(max(learned.last, start))
            # Without a profile, a long campaign must average over whole days.
            memory = max(
                _MEMORY * (last - first), _DAY * (end - start > 3 * _DAY and not len(self.profile)), 1e-9
            )
            kept = math.exp(-max(passed, 0) / memory)
            learned.requests, learned.span = (
                learned.requests * kept,
                learned.span * kept + memory * (1 - kept),
            )
            learned.last, learned.left = now, last - here
        learned.requests += 1
        # A first burst says little of the rate, so it is spread over at least a moment of the campaign.
        return 1 + learned.left * learned.requests / (learned.span + 1e-4 * learned.left + 1e-9)

    def _exposure(self, moment: float) -> float:
        """The seconds since 1970, each counted by its part of the profile."""
        if not (parts := len(self.profile)):
            return moment
        days, within = divmod(moment / _DAY, 1)
        whole, rest = divmod(within * parts, 1)
        passed = sum(self.profile[: int(whole)]) + rest * self.profile[int(whole)]
        return _DAY * (days + passed / sum(self.profile))


@dataclass
class _Learned:
    """Running means of the traffic.

    Attributes:
        gain: The usual size of a request's best gain.
        units: What a send usually takes of each total that it uses.
        due: How many sends each total should have had by now.
        requests: The recent ones, over a `span` of exposure up to the `last`, with so much `left`.
        requests_left: How many more are expected.
    """

    gain: float = 0.0
    seen: int = 0
    units: dict[str, float] = field(default_factory=dict)
    due: dict[str, float] = field(default_factory=dict)
    requests: float = 0.0
    span: float = 0.0
    last: float = -1.0
    left: float = 0.0
    requests_left: float = 0.0

    def see(self, gain: float, uses: Uses) -> None:
        self.seen += 1
        self.gain += (abs(gain) - self.gain) / min(self.seen, _AVERAGED)
        for name, use in uses.items():
            if use and name not in self.units:
                self.units[name] = abs(use)

    def see_units(self, uses: Uses) -> None:
        for name, use in uses.items():
            if use:
                unit = self.units.get(name, abs(use))
                self.units[name] = unit + (abs(use) - unit) / min(2 + self.due.get(name, 0.0), _AVERAGED / 10)
