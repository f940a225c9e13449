"""What each column of a log is for, and which of its arms is the control."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from truelift.economics import PerOffer
from truelift.feedback import InputError, counted, expect, quoted
from truelift.spelling import ages, values
from truelift.tables.sheets import name_key

MAX_OFFERS = 20
_SINGLE = "treatment", "outcome", "engagement", "revenue", "id", "user", "item", "weight"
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
_UNWANTED = re.compile(
    r"churn|cancel|unsub|opt(ed)? ?out|refund|default|charge ?(back|off)|complain|attrit|fraud|delinq"
    r"|uninstall|no ?show|drop(ped)? ?out|abandon|terminat|deactivat|inactiv|dormant|\b(not?|non) "
    r"|\b(return(s|ed)?|lapsed?|left|exited|quit|lost|bounced?|closed)\b"
)


def words(name: str) -> str:
    """A name as lower-case words: `isControl` and `is_control` are both `is control`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


@dataclass(frozen=True, kw_only=True)
class Roles:
    """The arguments of `Campaign` that describe its columns."""

    treatment: str
    outcome: str
    engagement: str | None = None
    revenue: str | None = None
    control: str | None = None
    offers: Sequence[str] = ()
    id: str | None = None
    user: str | None = None
    item: str | None = None
    features: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    user_features: Sequence[str] = ()
    item_features: Sequence[str] = ()
    propensity: PerOffer | None = None
    blank_as_zero: bool = False
    adjust_for: Sequence[str] = ()
    cluster: str | None = None
    weight: str | None = None
    goal: str | None = None
    positive: str | None = None
    as_of: str | None = None

    def __post_init__(self) -> None:
        for role in (*_SINGLE, "cluster"):
            if getattr(self, role) is not None:
                expect(getattr(self, role), str, f"Give the name of the {role} column, not its values.")
        taken: dict[str, str] = {}
        uses = [*self._singles().items(), *(("a feature", name) for name in self.named_features)]
        uses += [("--adjust-for", name) for name in self.adjust_for]
        for role, name in uses:
            if (first := taken.setdefault(name_key(name), role)) != role:
                raise InputError(f"Column {name!r} is given as {first} and as {role}. Choose one.")
        if self.features is not None and self.ignore:
            raise InputError("Give --features or --ignore, not both.")
        self._check_goal()

    def _check_goal(self) -> None:
        if self.goal not in (None, "max", "min"):
            raise InputError(f"--goal must be max or min; got {self.goal!r}.")
        names = [name for name in (self.outcome, self.positive) if name and _UNWANTED.search(words(name))]
        if names and not self.goal:
            raise InputError(
                f"The outcome {names[-1]!r} may be one that you want less of. Give --goal min to prevent "
                "it, with --margin as the worth of preventing one; or --goal max to raise it."
            )
        if self.goal == "min" and self.revenue:
            raise InputError(
                "--revenue is the value of an order, and an outcome to prevent has none. With --goal min, "
                "give the worth of preventing one as --margin: a number or a column."
            )

    def _singles(self) -> dict[str, str]:
        return {f"--{role}": name for role in _SINGLE if (name := getattr(self, role))}

    @property
    def named_features(self) -> list[str]:
        return [*(self.features or ()), *self.user_features, *self.item_features]

    @property
    def identifiers(self) -> list[str]:
        return [name for name in (self.id, self.user, self.item) if name]

    @property
    def person(self) -> str | None:
        """The column whose rows are capped by `--per-user`."""
        return self.user or self.id

    @property
    def unit(self) -> str | None:
        """The column whose rows share an error."""
        return self.cluster or self.person

    @property
    def aim(self) -> str:
        """What the offer is for, such as `lower 'churned'`."""
        outcome = repr(self.outcome) if self.positive is None else f"{self.outcome!r} = {self.positive!r}"
        return f"{'lower' if self.goal == 'min' else 'raise'} {outcome}"

    @property
    def observations(self) -> list[str]:
        names = self.treatment, self.outcome, self.engagement, self.revenue
        return [name for name in names if name]

    @property
    def propensity_columns(self) -> list[str]:
        given = self.propensity
        chances = given.values() if isinstance(given, Mapping) else [given]
        return [chance for chance in chances if isinstance(chance, str)]

    @property
    def columns(self) -> list[str]:
        """Every column that has a role other than feature."""
        design = [name for name in (self.cluster, self.weight) if name]
        known_before = [*self.adjust_for, *ages.as_of_columns(self.as_of)]
        return [*self.observations, *self.identifiers, *self.propensity_columns, *design, *known_before]


@dataclass(frozen=True)
class Arms:
    """The labels of the control and of the offers. An offer's number is its place, from 1."""

    control: str
    offers: list[str]

    def numbers(self, column: pl.Series) -> pl.Series:
        """Each row's arm; null for a label that is none of them."""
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
        "Check that it is the treatment, merge similar offers, or choose some with --offer."
    )
