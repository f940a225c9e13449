"""A plan's cut-offs, frozen, to decide on rows as they arrive."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from truelift.cells import Array, Cells
from truelift.data import values
from truelift.data.features import Features, require
from truelift.data.rows import content_hash, identity
from truelift.data.shards import Shards
from truelift.data.tables import Source, Table
from truelift.data.values import Reading
from truelift.display import Block, Shown, figure
from truelift.files import PathLike
from truelift.hashing import mix
from truelift.models import archive
from truelift.models.model import Model
from truelift.policy import audience as scored
from truelift.policy.candidates import rounded
from truelift.policy.sends import Valuation

_PLAIN = Reading(decimal=".")


@dataclass(frozen=True)
class Decision:
    """`profit` and `spend` are expected if the offer is sent; without a send, for the best offer."""

    send: bool
    offer: str | None
    profit: float
    spend: float


@dataclass(frozen=True, repr=False)
class Policy(Shown):
    """Sends a row its best offer when `profit - price * spend` is above `bar`. Get one from `Plan.freeze`."""

    model: Model
    valuation: Valuation
    price: float
    bar: float

    def decide(self, row: Mapping[str, Any], reading: Reading = _PLAIN) -> Decision:
        """The decision for one row, from a plain dict. It is what `apply` gives for that row."""
        columns = self.valuation.incentive.columns
        require(row, [*self.model.layout.encoder.names, *columns])
        x = self.model.layout.encoder.encode_one(row, reading)
        amounts = {name: _amount(name, row[name], reading) for name in columns}
        ids = [name for name in self.model.layout.roles.identifiers if name in row]
        offer, profit, spend = self._choose(
            self.model.predict(x),
            amounts,
            x,
            lambda: pl.DataFrame({"": [0]} | {n: [row[n]] for n in ids}),
            ids,
        )
        label = self.model.offers[offer[0] - 1] if offer[0] else None
        return Decision(label is not None, label, float(profit[0]), float(spend[0]))

    def apply(self, audience: Source, *, out: PathLike | None = None, reading: Reading | None = None) -> Any:
        """The decision for each row of a table. With `out`, they stream to that file instead."""
        table = scored.open_audience(self.model, audience, self.valuation.incentive.columns, reading)
        return scored.hand_over(self._decisions(table), table, out)

    def save(self, path: PathLike) -> None:
        """Write the policy file, which holds the model too."""
        archive.write(path, "policy", self)

    def blocks(self) -> list[Block]:
        rule = f"Policy: send where profit - {figure(self.price)} x spend > {figure(self.bar)}"
        return [Block(rule), *self.model.blocks()]

    def _decisions(self, table: Table) -> Shards:
        ids, reading, incentive = (
            scored.identifiers(self.model, table),
            table.reading,
            self.valuation.incentive,
        )

        def decide(frame: pl.DataFrame) -> pl.DataFrame:
            x = self.model.layout.encoder.encode(frame, reading)
            amounts = scored.amounts(frame, incentive, reading)
            offer, profit, spend = self._choose(self.model.predict(x), amounts, x, lambda: frame, ids)
            labels = pl.Series([None, *self.model.offers]).gather(offer)
            return scored.output(
                frame, ids, {"profit": profit, "spend": spend, "send": offer > 0, "offer": labels}
            )

        return table.read([*self.model.features, *ids, *incentive.columns]).map(decide)

    def _choose(
        self, cells: Cells, amounts: Mapping[str, Array], x: Features, frame: Any, ids: list[str]
    ) -> tuple[Array, Array, Array]:
        """Each row's offer (0 for none), profit and spend. Only a near tie pays for hashing its ids."""
        sends = self.valuation.candidates(cells, amounts, self.model.ranking, None)
        offer, worth = sends.best(self.price, None)
        slack, worths = 2e-7 * sends.gain.max(axis=0), sends.gain - self.price * sends.spend
        if ((abs(worth - self.bar) < slack) | ((worth - worths < slack).sum(axis=0) > 1)).any():
            keys = mix(content_hash(x), identity(frame(), ids))
            offer, worth = self.valuation.candidates(cells, amounts, self.model.ranking, keys).best(
                self.price, None
            )
        money, sent = self.valuation.money(cells, amounts), worth > self.bar
        shown = np.where(sent, offer, money.profit.argmax(axis=1) + 1)
        return (
            offer * sent,
            rounded(scored.of_offer(money.profit, shown)),
            scored.of_offer(money.spend, shown),
        )


def _amount(name: str, value: Any, reading: Reading) -> Array:
    if isinstance(value, Real) and 0 <= float(value) < np.inf:
        return np.array([value], float)
    return values.amounts(pl.Series(name, [value]), reading).to_numpy()


def load_policy(path: PathLike) -> Policy:
    """Open a policy file. Nothing in it is ever run."""
    return archive.read(path, "policy", Policy)
