"""Decisions within limits, each written to the ledger before it is given. It knows nothing of HTTP."""

from __future__ import annotations

import datetime as dt
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import orjson

from truelift.feedback import InputError, quoted
from truelift.hashing import hash_text
from truelift.policy.arrivals import Arrival
from truelift.policy.experiment import Experiment, check_shares
from truelift.policy.live import Policy
from truelift.policy.pacing import Pacer
from truelift.serving.admitting import Admitted, Person, admit, best
from truelift.serving.drift import Drift
from truelift.serving.ledger import Entry, Ledger
from truelift.serving.settings import Settings
from truelift.serving.weighing import Weighed, Weighing

State = dict[str, Any]
_INSERT = f"INSERT INTO {{decisions}} VALUES ({', '.join('?' * len(Entry._fields))})"
_SWEPT_AT_ONCE = 5_000


class Request(NamedTuple):
    """One row to decide on; or, with `slots`, some rows of which that many of the best are decided on."""

    id: str
    rows: list[Arrival]
    slots: int | None = None


class Unknown(InputError):
    """No decision has that `request_id`."""


class Service:
    """Its methods take turns: each is one transaction of the ledger."""

    def __init__(self, policy: Policy, ledger: Ledger, settings: Settings) -> None:
        ledger.open({"decisions": 0, "settings": {}, "swept": {}, "pacer": Pacer({}).to_dict()})
        settings = settings.over(ledger.read(lambda state: state["settings"]))
        self.ledger, self.settings, own = ledger, settings, policy.rule.experiment
        holdout, explore = (
            getattr(own, name, 0.0) if (given := getattr(settings, name)) is None else given
            for name in ("holdout", "explore")
        )
        check_shares(holdout, explore)
        valuation, layout = policy.rule.valuation, policy.model.layout
        seed = (own or Experiment.of(policy.model, valuation, 1.0, 0.0)).seed  # type: ignore[union-attr]
        experiment = Experiment(holdout, explore, len(valuation.offers), None, True, seed)
        self.weighing = Weighing(policy, settings.budget(valuation.budget), experiment)
        self.drift = Drift(layout.encoder)
        policy.model.at(self._as_of)
        Pacer(self.weighing.limits, settings.until, profile=settings.profile)
        seed = ledger.change(self._take_over)
        self.weighing = replace(self.weighing, experiment=replace(experiment, seed=seed))
        self.weighing.warm_up()

    @staticmethod
    def _about(weighing: Weighing) -> dict[str, Any]:
        """What a ledger's totals and its log mean."""
        layout, budget = weighing.policy.model.layout, weighing.budget
        return {
            "offers": weighing.valuation.offers,
            "control": layout.arms.control,
            "treatment": layout.roles.treatment,
            "ids": layout.roles.identifiers,
            "outcomes": layout.roles.observations[1:],
            "paid_means": _implied_by_a_payout(weighing),
            "counted": weighing.totals[3 + len(weighing.valuation.offers) :]
            + ["sends to each person"] * bool(budget.per_user),
        }

    def _take_over(self, state: State) -> int:
        """This process's limits become the ledger's. Gives its seed, so that each person keeps their draw."""
        about, weighing, settings = self._about(self.weighing), self.weighing, self.settings
        if state["decisions"]:
            self._check_fits(state["about"], about)
        pacer = Pacer.from_dict(state["pacer"])
        learned = {
            name: price
            for name, price in pacer.prices.items()
            if name in weighing.limits and pacer.until and settings.until
        }
        pacer = replace(
            pacer,
            limits=weighing.limits,
            until=settings.until,
            profile=list(settings.profile),
            prices=weighing.prices | learned,
        )
        state |= {"about": about, "pacer": pacer.to_dict()}
        state["settings"] = vars(settings)
        return state.setdefault("seed", weighing.experiment.seed)

    def _check_fits(self, ledger: dict[str, Any], ours: dict[str, Any]) -> None:
        if (ledger["offers"], ledger["ids"]) != (ours["offers"], ours["ids"]):
            raise InputError(
                f"{self.ledger.name} is of a campaign with the offers {quoted(ledger['offers'])} and the ids "
                f"{quoted(ledger['ids']) or 'none'}. Give this policy a new ledger."
            )
        if uncounted := [name for name in ours["counted"] if name not in ledger["counted"]]:
            raise InputError(
                f"{self.ledger.name} has not counted {', '.join(uncounted)} so far, so it cannot keep a "
                "limit on that. Leave the limit out, or start a new ledger."
            )

    def swap(self, policy: Policy) -> Weighing:
        """What would decide by another policy, under the same limits and draws. Set it as `weighing`."""
        own, served = policy.rule.valuation.budget, self.weighing.budget
        if not set(own.columns) <= set(served.columns):
            raise InputError(
                "The new policy has other exclusions or groups. Start the service again to serve it."
            )
        weighing = replace(self.weighing, policy=policy)
        self._check_fits(self._about(self.weighing), self._about(weighing))
        policy.model.at(self._as_of)
        weighing.warm_up()
        return weighing

    def use(self, weighing: Weighing) -> None:
        self.weighing, self.drift = weighing, Drift(weighing.policy.model.layout.encoder)

    @property
    def _as_of(self) -> str | None:
        return dt.date.today().isoformat() if self.settings.as_of == "today" else self.settings.as_of

    def read(self, row: Mapping[str, object]) -> Arrival:
        return self.weighing.read(row, self._as_of)

    def weigh(self, requests: Sequence[Request]) -> list[list[Weighed]]:
        """Each request's rows. A row with no id is told from others by its request's."""
        places = hash_text(
            [f"{request.id} {place}" for request in requests for place in range(len(request.rows))]
        )
        x, rows = self.weighing([row for request in requests for row in request.rows], places)
        self.drift.add(x)
        remaining = iter(rows)
        return [[next(remaining) for _ in request.rows] for request in requests]

    def decide(
        self, requests: Sequence[Request], weighed: Sequence[list[Weighed]]
    ) -> tuple[list[list[str]], list[Admitted]]:
        """Each request's answers in JSON, one for each slot; and the decisions that are new."""
        ledger, weighing, now = self.ledger, self.weighing, time.time()
        cap, experiment = weighing.budget.per_user, weighing.experiment

        def work(state: State) -> tuple[list[list[str]], list[Admitted]]:
            pacer, answers, people = (
                Pacer.from_dict(state["pacer"]),
                defaultdict(list),
                defaultdict[int, Person](Person),
            )
            if pacer.until is None:  # They are then those of whichever policy is deciding.
                pacer.prices = weighing.prices
            found = ledger.select_among(
                "SELECT request_id, slot, answer FROM {decisions} WHERE request_id IN",
                list({r.id for r in requests}),
            )
            for request_id, _, answer in sorted(found):
                answers[request_id].append(answer)
            if cap:
                keys = list({row.person for rows in weighed for row in rows})
                people |= {
                    key: Person(*counts)
                    for key, *counts in ledger.select_among("SELECT * FROM {people} WHERE person IN", keys)
                }
            entries, made = list[Entry](), []
            for request, rows in zip(requests, weighed, strict=True):
                if request.id in answers:
                    continue
                ranked = (
                    sorted(rows, key=lambda row: -best(row, pacer, now)[0])[: request.slots]
                    if request.slots
                    else rows
                )
                for slot, row in enumerate(ranked):
                    made.append(admitted := admit(row, pacer, people[row.person], cap, experiment, now))
                    entries.append(
                        _entry(weighing, state["decisions"] + len(made), request, slot, now, row, admitted)
                    )
                    answers[request.id].append(entries[-1].answer)
            ledger.execute_each(_INSERT, entries)
            ledger.execute_each(
                "INSERT INTO {people} VALUES (?, ?, ?, ?) ON CONFLICT (person) DO UPDATE "
                "SET sent = excluded.sent, planned = excluded.planned, seen = excluded.seen",
                [(key, *vars(person).values()) for key, person in people.items() if cap],
            )
            state |= {"pacer": pacer.to_dict(), "decisions": state["decisions"] + len(made)}
            return [answers[request.id] for request in requests], made

        return ledger.change(work)

    def report(
        self, request_id: str, slot: int, spend: float | None, outcome: Mapping[str, object] | None
    ) -> None:
        """What came of a decision. A `spend` is the real payout, which replaces any earlier figure."""

        def work(state: State) -> None:
            statement = "SELECT * FROM {decisions} WHERE request_id = ? AND slot = ?"
            if not (found := self.ledger.execute(statement, request_id, slot).fetchone()):
                raise Unknown(
                    f"No decision has the request_id {request_id!r}. Report only on those that were answered."
                )
            entry = Entry(*found)
            if spend is not None:
                self._settle(state, [(entry, entry.certain + spend)])
            if outcome is not None and entry.details:
                reported = dumped(orjson.loads(entry.outcome or "{}") | {**outcome})
                self.ledger.execute(
                    "UPDATE {decisions} SET outcome = ? WHERE number = ?", reported, entry.number
                )

        self.ledger.change(work)

    def _settle(self, state: State, real: Sequence[tuple[Entry, float]]) -> None:
        pacer = Pacer.from_dict(state["pacer"])
        for entry, spend in real:
            pacer.correct(dict.fromkeys(["spend", *filter(None, [entry.spend_group])], spend - entry.spend))
        statement = "UPDATE {decisions} SET spend = ?, settled = 1 WHERE number = ?"
        self.ledger.execute_each(statement, [(spend, entry.number) for entry, spend in real])
        state["pacer"] = pacer.to_dict()

    def sweep(self) -> bool:
        """Let some old sends lapse, and forget some old rows. Says whether there may be more to do."""

        def due(state: State, task: str, age: float | None) -> list[Entry]:
            if age is None:
                return []
            statement = "SELECT * FROM {decisions} WHERE number > ? ORDER BY number LIMIT ?"
            entries, before = [], time.time() - age
            for row in self.ledger.execute(statement, state["swept"].get(task, 0), _SWEPT_AT_ONCE):
                if (entry := Entry(*row)).at >= before:
                    break
                entries.append(entry)
                state["swept"][task] = entry.number
            return entries

        def work(state: State) -> bool:
            lapsed, old = due(state, "lapse", self.settings.lapse), due(state, "keep", self.settings.keep)
            self._settle(
                state, [(entry, entry.certain) for entry in lapsed if entry.spend and not entry.settled]
            )
            if old:
                statement = (
                    "UPDATE {decisions} SET details = NULL, outcome = NULL WHERE number BETWEEN ? AND ?"
                )
                self.ledger.execute(statement, old[0].number, old[-1].number)
            return _SWEPT_AT_ONCE in (len(lapsed), len(old))

        return self.ledger.change(work)

    def budget(self) -> dict[str, Any]:
        """The totals so far, and each limit with its price."""

        def work(state: State) -> dict[str, Any]:
            pacer = Pacer.from_dict(state["pacer"])
            limits = {
                name: {
                    "limit": abs(limit),
                    "used": pacer.used.get(name, 0) * (-1 if limit < 0 else 1),
                    "price": pacer.prices.get(name, 0.0),
                }
                for name, limit in pacer.limits.items()
            }
            totals = {
                "sends": round(pacer.used.get("sends", 0)),
                "spend": round(pacer.used.get("spend", 0.0), 9) + 0.0,
            }
            return totals | {"decisions": state["decisions"], "limits": limits}

        return self.ledger.read(work)


def _implied_by_a_payout(weighing: Weighing) -> list[str]:
    """The columns that must be yes where an offer was paid for."""
    roles, on_purchase = weighing.policy.model.layout.roles, weighing.valuation.incentive.needs_purchase
    bought = on_purchase and not (roles.numeric or roles.positive or roles.revenue or roles.goal == "min")
    return [*filter(None, [roles.engagement]), *[roles.outcome] * bought]


def dumped(value: object) -> str:
    return orjson.dumps(value).decode()


def _entry(
    weighing: Weighing, number: int, request: Request, slot: int, now: float, row: Weighed, admitted: Admitted
) -> Entry:
    """A row that is not sent to is described by its most profitable offer, as in a plan."""
    (offer, chances), offers, profits = admitted, weighing.valuation.offers, row.figures["profit"]
    shown = offer - 1 if offer else profits.index(max(profits))
    figures = {name: by_offer[shown] for name, by_offer in row.figures.items()}
    answer: dict[str, object] = {
        "send": offer > 0,
        "offer": offers[shown] if offer else None,
        "propensity": sum(chances),
    }
    answer |= {"profit": figures.pop("profit"), "spend": (spend := figures.pop("spend"))}
    if len(offers) > 1:
        answer["propensities"] = dict(zip(offers, chances, strict=True))
    if request.slots:
        answer["item"] = row.arrival.row[str(weighing.policy.model.layout.roles.item)]
    spend, certain = (spend, figures.pop("certain")) if offer else (0.0, 0.0 * figures.pop("certain"))
    details = dumped({"row": row.arrival.row, "figures": figures})
    return Entry(number, request.id, slot, now, dumped(answer), details, spend, certain, row.group, 0, None)
