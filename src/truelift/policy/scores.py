"""What a model expects of each row of an audience, before any decision."""

from __future__ import annotations

import datetime as dt

import polars as pl

from truelift.arrays import Array
from truelift.campaigns.roles import Roles
from truelift.economics import Incentive
from truelift.files import PathLike
from truelift.five_strata import row_scores
from truelift.means import LATER, OUTCOME, Means, guardrail
from truelift.menu import Menu
from truelift.models.model import Model, fitted
from truelift.policy.audience import Audience, hand_over, identifiers, open_audience, output
from truelift.policy.candidates import of_offer
from truelift.policy.terms import menu_of
from truelift.policy.valuation import Valuation, amounts, unpack_means
from truelift.spelling.values import Reading
from truelift.tables.table import Source


def harms(means: Means, menu: Menu) -> dict[str, Array]:
    """What each of the means' offers adds to each guardrail, and what is left of an uplift that fades."""
    lasting = {"lasting_uplift": means.uplift + means.effect(LATER)} if LATER in means.quantities else {}
    return lasting | {
        f"extra_{name}": means.effect(guardrail(place)) for place, name in enumerate(menu.guardrails)
    }


def as_logged(outcome: Array, roles: Roles) -> Array:
    """An outcome to prevent is flipped as it is read. This flips it back."""
    return (0 if roles.numeric else 1) - outcome if roles.goal == "min" else outcome


def score(
    model: Model,
    audience: Source,
    incentive: Incentive | None = None,
    *,
    out: PathLike | None = None,
    as_of: str | dt.date | None = None,
    accept_shift: bool = False,
    reading: Reading | None = None,
) -> Source:
    """Each row's strata, uplift and rates, and its outcome with and without the offer.

    With several offers the plain columns are for the `offer` with the most uplift or, given an incentive,
    the most profit. Every offer also has its own, such as `uplift_off10`. A dose has only its uplift and
    profit.

    Args:
        model: A fitted model.
        audience: The rows, with the model's features.
        incentive: A `Coupon` or `Cash`, to give each offer's `profit` and `spend` too.
        out: Stream the scores to this file, and return None.
        as_of: The column or date from which ages are counted. By default, the log's.
        accept_shift: Go on with an audience that looks broken.
        reading: Settles what a file leaves ambiguous.

    Returns:
        A row for each of the audience's, as the caller's kind of table (polars for a path).

    Examples:
        >>> tl.score(model, shop.audience).columns[:4]
        ['row', 'customer', 'never_buyer', 'never_taker']
        >>> tl.score(model, shop.audience, coupon).columns[-4:]
        ['outcome_unsent', 'outcome_sent', 'profit', 'spend']
    """
    model = fitted(model).at(as_of)
    valuation = None if incentive is None else Valuation.of(model, incentive, None, 0)
    table = open_audience(model, audience, incentive.columns if incentive else (), reading)
    ids, layout, spelling = identifiers(model, table), model.layout, table.reading
    menu = valuation.menu if valuation else menu_of(layout)

    def figures(means: Means) -> dict[str, Array]:
        outcomes = {"outcome_unsent": means.unsent(OUTCOME), "outcome_sent": means.sent(OUTCOME)}
        outcomes = {name: as_logged(outcome, layout.roles) for name, outcome in outcomes.items()}
        return row_scores(means, layout.controls_engage) | outcomes | harms(means, menu)

    def describe(frame: pl.DataFrame) -> pl.DataFrame:
        means, money = unpack_means(frame), {}
        uplift = menu.effect(means, OUTCOME)
        if valuation:
            found = valuation.money(means, amounts(frame, valuation.incentive, spelling))
            money = {"profit": found.profit, "spend": found.spend}
        best = money.get("profit", uplift).argmax(axis=1) + 1
        shown = figures(menu.chosen(means, best))
        columns: dict[str, Array | pl.Series] = {name: matrix[:, 0] for name, matrix in shown.items()}
        columns |= {name: of_offer(matrix, best) for name, matrix in money.items()}
        if len(menu.offers) > 1:
            every = {"uplift": uplift, **money} if menu.doses else figures(means) | money
            every.pop("spend" if menu.doses else "outcome_unsent", None)
            columns |= menu.decided(best)
            for offer, a in menu.in_order(range(len(menu.offers))).items():
                columns |= {f"{name}_{offer}": matrix[:, a] for name, matrix in every.items()}
        return output(frame, ids, columns)

    scored = Audience.of(model, table, valuation, accept_shift=accept_shift).scored
    return hand_over(scored.map(describe), table, out)
