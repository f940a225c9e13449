"""The engine's priors and thresholds, each with its reason. They were chosen on the campaigns of
`benchmarks/family.py` and on the `TUNING` half of `benchmarks/real_family.py`.

Effects are in log-odds for a term with unit variance. A score is a chi-squared statistic with one degree
of freedom, so that of a useless candidate averages 1.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np


class Kind(IntEnum):
    """A term is an intercept, one shape of a column, or a product of shapes."""

    INTERCEPT = 0
    LINEAR = 1
    QUADRATIC = 2
    HIGHER_ORDER = 3
    STEP = 4
    INDICATOR = 5
    PAIR = 6
    TRIPLE = 7


class Relevance(IntEnum):
    """Where a column is already known to matter: to no head, to another one, or to this one."""

    NOWHERE = 0
    ELSEWHERE = 1
    HERE = 2


class Effort(NamedTuple):
    """The `rounds` of the search for terms and their `width`. Trees are tried on heads whose rows hold
    `tree_information` or more, counted as buyers are."""

    rounds: int
    width: float
    tree_information: float


class Slab(NamedTuple):
    """A coefficient is normal with the chance `inclusion`, and otherwise zero."""

    inclusion: float
    mean: float
    spread: float


EFFORTS = {"fast": Effort(1, 0.6, np.inf), "normal": Effort(2, 1.0, 50_000)}
PROPENSITY_SEARCH = Effort(2, 1.0, np.inf)  # It is given its trees as columns.

# One for each ensemble that `--effort` averages. An ensemble has trees of its own, so these try none.
ENSEMBLE_SEARCHES = {
    "normal": [Effort(2, 1.0, np.inf)],
    "thorough": [Effort(2, 1.0, np.inf), Effort(3, 1.5, np.inf), Effort(4, 2.0, np.inf)],
}

# The prior chance that a term is not zero, for each relevance. By effect heredity, a curve or a product
# is unlikely until its columns matter.
INCLUSION = {
    Kind.INTERCEPT: (0.85, 0.85, 0.85),
    Kind.LINEAR: (0.35, 0.7, 0.7),
    Kind.INDICATOR: (0.25, 0.5, 0.5),
    Kind.QUADRATIC: (0.05, 0.15, 0.5),
    Kind.HIGHER_ORDER: (0.025, 0.075, 0.25),
    Kind.STEP: (0.025, 0.075, 0.25),
    Kind.PAIR: (0.025, 0.075, 0.25),
    Kind.TRIPLE: (0.005, 0.015, 0.05),
}
SPARSE_INCLUSION = 0.1  # Multiplies those for a head that theory says is zero, until the data says otherwise.

# A spike at zero and six normal slabs, whose sizes run from too small to see to nearly decisive.
EFFECT_VARIANCES = np.array([0, 0.02, 0.05, 0.12, 0.3, 0.8, 2.0]) ** 2
SLAB_WEIGHTS = np.array([0, 0.28, 0.32, 0.22, 0.12, 0.045, 0.015])  # Most real effects are small.
PRIOR_TERMS = 8  # The prior counts for this many terms of a family, so a large family overrules it.
FLAT_VARIANCE = 25  # Wide enough not to shrink, and finite so that a separated fit still ends.
NEW_TERM_VARIANCE = 0.003  # A new term starts small, and must earn its place.

MOST_DEGREE = 4  # Finer detail is left to steps and trees.
FEW_VALUES = 4  # A column with no more gets an indicator for each, which fits any curve.
STEP_TRIES = 15  # About how many independent thresholds a column offers, to discount the best of them.

LEAST_SCORE = 2.0  # Akaike's penalty. It only saves work, as shrinkage decides what stays.
LEAST_STEP_SCORE = 8.0  # The same, for the best of `STEP_TRIES`.
RELEVANCE_BONUS = 2.0  # Added to a score for each step of relevance.
NEW_TERMS = 25  # For each head in a round, of single shapes and again of products. It bounds the time.
PRODUCT_FACTORS = 24  # The shapes that are paired in a round.
WIDE_PRODUCT_FACTORS = 64  # The same, once, for pure interactions.
PILOT_HEADS = 3  # `base`, `gain` and `direct` may follow the pilot. One offer's own heads have too few rows.

# Of the shrinkage factor, which is the share of a term's estimate that survives its prior.
DROPPED = 0.03  # Under this, a term adds nothing but time.
LIKELY = 0.5  # Over this, it may be a factor of a product.
RELEVANT = 0.8  # Over this, its columns are known to matter.

ID_RANK = 12  # The most factors in a user-item term. The data chooses how many of them.
ID_VARIANCE = 0.2  # Where the estimate of the id effects' variance starts.
# Of the largest singular value that noise would give: a factor is admitted a little under it, as the
# penalty then shrinks a spurious one away.
ID_FACTOR_ADMISSION, ID_FACTOR_PENALTY = 0.9, 0.65

# Oblivious trees. Regret moved by under 3% over depths of 3 to 7, penalties of 10 to 40 and half the rate.
TREE_DEPTH, TREE_PENALTY, TREE_RATE = 7, 20.0, 0.15  # Deep trees, shrunk by level, need the fewest.
TREE_INPUT_SHARE, TREE_SPLIT_ROWS = 0.35, 50_000  # What each split is chosen from, to vary the trees.
TREE_PATIENCE, MOST_TREES = 8, 400
TREE_OVERRUN = 1.25  # Trees on all the rows overfit later than those that hold an inner fold out.
TREE_RATE_ROWS, MOST_TREE_RATE = 50_000, 0.5  # On more rows a step is surer, and grows as their cube root.

# Hard rules. A condition is the best of thousands of cuts, which by luck reaches a chi-squared of about 10.
MOST_BOXES, BOX_STARTS, CONDITION_PENALTY = 10, 3, 15.0
BOX_ROWS = 40_000  # Enough to place a cut within a bin or two.

# Two inner folds save a quarter of the time, but on small logs they add 4% to the regret.
INNER_FOLDS, TWO_FOLD_ROWS = 3, 150_000
LEAST_STACKING_ROWS = 10  # In each inner fold, of each combination of engaging and buying.
STACKING_PRIOR = (2.0, 2.0)  # Dirichlet counts for the regression and the trees, which lean to their mean.
WON_STACKING_PRIOR = (0.5, 2.0, 2.0)  # A gain in the odds comes first. Where it fails, it fails by far.
# The forms of the gap between ignoring an offer and not getting it. A reminder is common, and adds sales.
GAP_FORMS = {
    "keener buyers engage": Slab(0.4, 0.0, 0.6),
    "the message moves the odds": Slab(0.1, 0.0, 0.2),
    "it adds to the chance": Slab(0.15, 0.08, 0.1),
    "it wins those whom the offer would": Slab(0.3, 0.12, 0.12),
    "it follows the features, as the regression has it": Slab(0.5, 0.0, 1.0),
}

# Numeric outcomes, doses and guardrails. These were chosen on the `TUNING` half of
# `benchmarks/outcome_family.py`.
HURDLE_BUYERS = 0.4  # With fewer, the chance of a purchase and its size are learned apart.
SIGNED_SHARE = (
    0.12  # Negative amounts that are more of the positive ones, or come to more, are no mere refunds.
)
# The largest residuals are drawn in, unless they are within a few standard deviations.
CLIPPED_SHARE, LEAST_CLIP = 0.02, 2.5
VARIANCE_BANDS = 8
CONTRAST_PRIOR = (2.0, 1.5, 1.5)  # Dirichlet counts for the regression, the additive one and the trees.
CONTRAST_TREE_CAUTION = 3.0  # An effect is fainter than a level, so its trees count rows as that much less.
DOSE_POWER = 0.75  # Before the data speaks, twice the dose does 1.7 times as much.
DOSE_SPREAD, DOSE_SMOOTHNESS = 0.22, 0.6  # Of the curve about that, and its length scale within the range.
# In standard errors, before a deeper offer is believed to do less. Each row's own curve was fitted to these
# rows, which flatters it.
FALLING_EVIDENCE, FALLING_EVIDENCE_BY_ROW = 2.0, 5.0
