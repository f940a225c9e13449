"""The best plan under many limits: their prices, and then whole decisions for the rows nearest to a tie."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.encoding.rows import PERSON
from truelift.feedback import InputError, counted
from truelift.policy.allocation import Cutoff
from truelift.policy.constraints import CAPS, REACH, SENDS, SPEND, Name
from truelift.policy.dual import Dual, Scale
from truelift.policy.prices import Demands, Prices, tags_of
from truelift.policy.softmax import Point, choices, floors, leads
from truelift.tables.shards import ROW, Shards

_JITTER = 1e-5  # Of a typical gain.
_GAP = 4e-4  # The share of the profit that settling the ties may leave.
_NODES = 30
_RULED_OUT = -1e30


@dataclass(frozen=True)
class Programme:
    """The `dual`, of demands with this `jitter`, and the `names` of its limits."""

    dual: Dual
    jitter: float
    names: list[Name]

    @classmethod
    def of(cls, demands: Shards, room: Array, per_user: int | None, names: list[Name]) -> Programme:
        """With a cap for each user, a user's rows must be in one shard."""
        rows, scale = _measured(demands, len(room))
        jitter = _JITTER * scale.typical

        def prepared(frame: pl.DataFrame) -> pl.DataFrame:
            return Demands.of(frame.sort(PERSON, ROW) if per_user else frame).jittered(jitter).frame()

        return cls(Dual(demands.map(prepared).keep(), rows, room, per_user, scale), jitter, names)

    def roughly(self) -> Prices:
        """Prices that keep each limit to within some rows, or as nearly as any can."""
        return Prices(self.dual.solve(doubt=max(5.0, self.dual.rows / 5_000))[0].prices, self.jitter)

    def exactly(self) -> Prices:
        """Prices and ties under which every limit holds."""
        point, near = self.dual.solve()
        prices, limits = Prices(point.prices, self.jitter), int(np.isfinite(self.dual.room).sum())
        used, gain = self.totals(prices)
        if not point.prices.any() and self._holds(used):
            return prices
        if not self.dual.is_stuck(point):
            frame = near.shards.collect()
            lead = leads(Demands.of(frame), point, near.per_user)
            for count in (40 + 8 * limits) * 4 ** np.arange(3):
                nearest = np.sort(np.argsort(lead, kind="stable")[:count])
                settled = self._settled(
                    prices, point, frame, nearest, float(lead[nearest].max(initial=0)), used, gain
                )
                if settled and self._holds(self.totals(settled)[0]):
                    return settled
        raise self._conflict()

    def totals(self, prices: Prices) -> tuple[Array, float]:
        """What the decision rule uses at these prices, and what it gains."""
        cutoff, per_user = cutoff_at(prices), self.dual.per_user

        def totals(demands: Demands) -> Array:
            offer = cutoff.decide(prices.charged(demands), per_user)
            sent = np.flatnonzero(offer)
            gain = demands.people[sent] @ demands.sends.gain[offer[sent] - 1, sent]
            return np.r_[demands.usage(offer, len(prices.by_total)), gain]

        found: Array = self.dual.gather(totals, lambda some, more: some + more)
        return found[:-1], float(found[-1])

    def _holds(self, used: Array) -> bool:
        return bool((used <= self.dual.room + 1e-12 * abs(used)).all())

    def _settled(
        self,
        prices: Prices,
        point: Point,
        frame: pl.DataFrame,
        rows: Array,
        width: float,
        used: Array,
        gain: float,
    ) -> Prices | None:
        """The best whole decisions for some `rows` of the frame, none of which leads by more than `width`."""
        demands, per_user, room, units = (
            Demands.of(frame),
            self.dual.per_user,
            self.dual.room,
            self.dual.scale.units,
        )
        worth, now = demands.worth(point.prices), choices(demands, point.prices, per_user)
        floor, width = floors(demands, worth, point.temperature, per_user), min(width, -_RULED_OUT / 10)
        best, open_rows = np.maximum(worth.max(axis=0), floor), np.isin(np.arange(len(now)), rows)
        offer, row = np.nonzero(open_rows & (best - worth <= width) & (worth > _RULED_OUT))
        places, amounts = demands.uses(row, offer, len(room))
        matrix, limited = np.zeros((len(room), len(row))), np.isfinite(room)
        np.add.at(matrix, (places, np.arange(len(row))), amounts)
        left = (room - used + demands.usage(now * open_rows, len(room))) / units
        is_count = (matrix % 1 == 0).all(axis=1) & (units == 1)
        sums = [
            (matrix[k] / units[k], -np.inf, left[k] - 3e-6 * ~is_count[k] * (left[k] > 3e-6))
            for k in np.flatnonzero(limited)
        ]
        sums += [(row == one, 0, 1) for one in np.flatnonzero(np.bincount(row) > 1)]
        for person in np.unique(demands.sends.person[rows]) if per_user else ():  # type: ignore[index]
            theirs = demands.sends.person == person
            places_left = int(per_user or 0) - np.count_nonzero(now[theirs & ~open_rows])
            sums.append((theirs[row], places_left * (floor[theirs][0] > width), places_left))
        gains, taken = demands.people[row] * demands.sends.gain[offer, row], now[row] == offer + 1
        typical = self.dual.scale.typical
        if (chosen := _best_choice(gains / typical, (gain - gains @ taken) / typical, sums)) is None:
            return None
        offers = np.zeros(len(now), np.int32)
        offers[row[chosen]] = offer[chosen] + 1
        alone, with_place = tags_of(demands)
        tags = np.where(pl.Series(alone).is_duplicated(), with_place, alone)[rows]
        order, lead = tags.argsort(), float((best - worth)[offer, row].max(initial=0))
        nudge = 4 * max(lead, float(abs(best - floor)[row[~chosen]].max(initial=0))) + 100 * point.temperature
        return replace(prices, tags=tags[order], offers=offers[rows][order], nudge=nudge)

    def _conflict(self) -> InputError:
        """Sending nothing keeps all but the least reach. So the limits in conflict with that are those which
        have a price when the aim is to send as many as possible."""
        dual, others = self.dual, np.arange(len(self.names)) != REACH

        def counting(frame: pl.DataFrame) -> pl.DataFrame:
            demands = Demands.of(frame)
            gain = np.where(demands.sends.gain > _RULED_OUT, 1.0, demands.sends.gain)
            return replace(demands, sends=replace(demands.sends, gain=gain)).frame()

        room, scale = np.where(others, dual.room, np.inf), dual.scale._replace(typical=1.0, largest=1.0)
        widest = Dual(dual.shards.map(counting), dual.rows, room, dual.per_user, scale)
        most, point = widest.best_gain(Point(np.zeros(len(room)), 0.25))
        pressure = point.prices * scale.units
        clashing = ", ".join(
            str(name) for name, price in zip(self.names, pressure, strict=True) if price > 0.01
        )
        if dual.room[REACH] == np.inf:
            return InputError(
                f"No plan was found that keeps all of {clashing}. Raise one of them, or explore less."
            )
        cause = clashing or "the rows that may get an offer, after any exclusions, holdout and --per-user"
        return InputError(
            f"These limits cannot all hold: --min-sends, and {cause}. The most that they allow is about "
            f"{counted(max(1, round(-dual.room[REACH] - most)), 'send')} short. Lower --min-sends, or loosen "
            "another."
        )


def cutoff_at(prices: Prices) -> Cutoff:
    return Cutoff(float(prices.by_total[SPEND]), float(prices.by_total[SENDS]))


def _measured(demands: Shards, totals: int) -> tuple[int, Scale]:
    def summary(frame: pl.DataFrame) -> Array:
        some = Demands.of(frame.gather_every(len(frame) // 20_000 + 1))
        possible = some.sends.gain > _RULED_OUT
        gain, sizes = abs(some.sends.gain[possible]), (some.sends.spend, *some.harm)
        sums = [possible.sum(), gain.sum(), *(abs(size[possible]).sum() for size in sizes)]
        return np.array(
            [[len(frame), len(some.sends.gain), gain.max(initial=0), len(some), some.people.sum(), *sums]]
        )

    found = demands.gather(summary, lambda first, second: np.vstack([first, second]))
    rows, _, _, sampled, people, sends, *sums = found.sum(axis=0)
    gain, spend, *harms = (total / sends if total else 1.0 for total in sums)
    units = np.ones(totals)
    units[SPEND] = units[CAPS + int(found[0, 1]) :] = spend
    units[totals - len(harms) :] = harms
    return int(rows), Scale(gain, found[:, 2].max() or 1.0, people / sampled if people else 1.0, units)


def _best_choice(gains: Array, elsewhere: float, sums: list[tuple[Array, float, float]]) -> Array | None:
    """Which items to take, if any will do. Each of the `sums` has its weights, its least and its most."""
    import highspy

    if not len(gains):
        return np.zeros(0, bool)
    highs, items = highspy.Highs(), np.arange(len(gains), dtype=np.int32)
    options: dict[str, bool | float | str] = {
        "output_flag": False,
        "threads": 1,
        "mip_rel_gap": _GAP,
        "mip_max_nodes": _NODES,
        "presolve": "off",
    }
    for option, value in options.items():
        highs.setOptionValue(option, value)
    highs.addVars(len(gains), np.zeros(len(gains)), np.ones(len(gains)))
    highs.changeColsCost(len(gains), items, -gains)
    highs.changeColsIntegrality(len(gains), items, np.ones(len(gains), np.uint8))
    highs.changeObjectiveOffset(-elsewhere)
    for weights, least, most in sums:
        among = items[weights != 0]
        highs.addRow(least, most, len(among), among, weights[among].astype(float))
    highs.run()
    solution = highs.getSolution()
    return np.array(solution.col_value) > 0.5 if solution.value_valid else None
