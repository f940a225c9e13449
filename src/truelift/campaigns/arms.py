"""A log's arms: which is the control, and which are offers."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

import polars as pl

from truelift.campaigns.doses import Doses
from truelift.campaigns.roles import Roles, words
from truelift.feedback import InputError, counted, quoted
from truelift.spelling import values
from truelift.spelling.values import Reading

MAX_OFFERS = 20
_CONTROL = re.compile(
    r"(control|ctrl|hold ?out)( group)?|none|nothing|baseline|placebo|bau|business as usual|0|no|false"
    r"|un(treated|exposed|sent)"
)
# What "no ..." must be followed by to mean that nothing was sent. "No minimum" is an offer.
_ANY_OFFER = re.compile(
    r"(offer|coupon|voucher|discount|promo(tion)?|incentive|reward|bonus|treatment|action|campaign|contact"
    r"|e? ?mail|message|sms|text|push|notification|call|letter|ad|send)s?"
    r"|sent|shown|treated|exposed|contacted|targeted|e?mailed"
)
_MARKS_CONTROL = re.compile(
    r"control|ctrl|hold ?out|held ?out|placebo|suppress|exclu|withh[eo]ld|\bun(treated|sent|exposed)|\bnot? "
    r"|\b[ugl]?cg\b"
)


@dataclass(frozen=True)
class Arms:
    """The labels of the control and of the offers. An offer's number is its place, from 1.

    With `doses`, each offer is a knot of the response, and stands for the doses near it.
    """

    control: str
    offers: list[str]
    doses: Doses | None = None

    @classmethod
    def of_doses(cls, doses: Doses) -> Arms:
        control, *offers = map(doses.label, doses.knots)
        return cls(control, offers, doses)

    def numbers(self, column: pl.Series, reading: Reading | None = None) -> pl.Series:
        """Each row's arm; null for a label that is none of them."""
        if self.doses:
            return pl.Series(self.doses.arms(self.doses.read(column, reading or Reading())), dtype=pl.Int8)
        known = arm_keys(pl.Series([self.control, *self.offers]))
        return values.by_distinct(
            column,
            lambda labels: (
                arm_keys(labels).replace_strict(known, range(len(known)), default=None).cast(pl.Int8)
            ),
        )


def arm_keys(column: pl.Series) -> pl.Series:
    """What an arm is matched by: `TRUE`, `Yes` and `1.0` are all `1`."""
    answers = {word: str(int(truth)) for word, truth in values.TRUTH.items() if len(word) > 1}
    letters = values.labels(column).fill_null("")
    return letters.replace(answers | {"y": "1", "n": "0"})


def find_arms(cells: pl.DataFrame, roles: Roles) -> Arms:
    """Tell the control from the offers. `cells` counts `rows` by `label`, `engaged` and `bought`."""
    arms = (
        cells.sort("rows", "label", descending=[True, False])
        .with_columns(key=pl.col("label").map_batches(arm_keys, pl.String))
        .group_by("key")
        .agg(
            pl.col("label").first().fill_null(""),
            pl.col("rows").sum(),
            ((pl.col("bought", "engaged") * pl.col("rows")).sum()),
        )
        # By their counts and not their names, so that renaming an arm changes no result.
        .sort("rows", "bought", "engaged", "key", descending=True)
    )
    labels = dict(zip(arms["key"], arms["label"], strict=True))
    shown, column = quoted(sorted(labels.values()), 10), roles.treatment
    if "" in labels and roles.control != "":
        raise InputError(
            f"Column {column!r} is blank on {counted(arms.filter(key='')['rows'].item())}. "
            "Fill in their arm or, if a blank means that nothing was sent, add --control ''."
        )
    if len(labels) < 2:
        raise InputError(
            f"Column {column!r} holds only {shown}. The log needs rows that were sent the offer "
            "and rows that were not."
        )
    named = [*roles.offers, *([] if roles.control is None else [roles.control])]
    keys = arm_keys(pl.Series(named, dtype=pl.String)).to_list()
    if lacking := [name for name, key in zip(named, keys, strict=True) if key not in labels]:
        raise InputError(f"Column {column!r} has no arm {quoted(lacking)}. Its arms are {shown}.")
    controls = [key for key in labels if _means_no_offer(key, labels)]
    if roles.control is None and set(labels) == {"0", "1"} and _MARKS_CONTROL.search(words(column)):
        raise InputError(
            f"By its name, column {column!r} may mark the rows that got no offer. If so, give "
            f"--control {labels['1']!r}; if it marks those that got one, give --control {labels['0']!r}."
        )
    if roles.control is None and len(controls) != 1:
        raise InputError(
            f"Column {column!r} holds {shown}, and it is unclear which got no offer. "
            "Name that one with --control."
        )
    control = controls[0] if roles.control is None else keys.pop()
    offers = [label for key, label in labels.items() if key != control and key in (keys or labels)]
    if not offers:
        raise InputError("--offer names only the control. Name an arm that was sent an offer.")
    if len(offers) > MAX_OFFERS:
        too_many_arms(column)
    return Arms(labels[control], offers)


def _means_no_offer(key: str, arms: Collection[str]) -> bool:
    label = re.sub(r"(?<=\w)[-_](?=\w)", " ", key)
    negation, _, what = label.partition(" ")
    lacks_offer = _ANY_OFFER.fullmatch(what) or (what.isalpha() and what in arms)
    return bool(_CONTROL.fullmatch(label) or (negation in ("no", "not", "non") and lacks_offer))


def too_many_arms(column: str) -> None:
    raise InputError(
        f"Column {column!r} has more than {MAX_OFFERS} offers, which is the limit. "
        "If it holds the size of a discount, give --dose. Otherwise check that it is the treatment, merge "
        "similar offers, or choose some with --offer."
    )
