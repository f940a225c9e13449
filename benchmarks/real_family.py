"""Campaigns in which real columns decide who responds, so that no formula of ours shapes the truth.

Three yes-or-no facts about each row are hidden from the features. They say who could buy unsent, who could
take the offer, and whom it could win. Coins thin them to a campaign's rates. The features and those facts
are real, and the campaign is simulated. Settings are chosen on `TUNING`; `UNSEEN` uses other tables.
"""

from dataclasses import dataclass

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
from family import Terms
from real_tables import table

from truelift.arrays import Array
from truelift.datasets.simulator import Simulation, observe
from truelift.five_strata import Chances

_MOST_AUDIENCE = 40_000


@dataclass(frozen=True)
class RealCase(Terms):
    """`features` is a pattern for the columns' names; `hidden` has the three facts as pandas expressions.

    `selection` is the share of those who would have bought and ignored the offer that take it after all.
    """

    source: str
    features: str
    hidden: tuple[str, str, str]
    rows: int
    buy_rate: float = 0.4
    take_rate: float = 0.6
    effect: float = 0.3
    reminder: float = 0.0
    selection: float = 0.0
    treated: float = 0.5
    engagement: bool = True

    def simulate(self, seed: int) -> tuple[Simulation, Array]:
        """The campaign, and the scores on its audience of a learner that saw every row's true profit."""
        rng, whole = np.random.default_rng(seed), table(self.source)
        people = whole.iloc[rng.permutation(len(whole))[: self.rows + _MOST_AUDIENCE]]
        keen, curious, movable = (people.eval(fact).to_numpy(float)[:, None] for fact in self.hidden)
        mu0 = self.buy_rate * keen
        taking = self.take_rate * (0.15 + 0.85 * curious) if self.engagement else np.ones_like(mu0)
        buyers_taking, reminded = taking + self.selection * (1 - taking), self.reminder * movable
        won = 1 - (1 - reminded) * (1 - self.effect * movable)
        truth = Chances(
            mu0,
            p01=mu0 * (1 - buyers_taking) + (1 - mu0) * (1 - taking) * reminded,
            p10=(1 - mu0) * taking * (1 - won),
            p11=mu0 * buyers_taking + (1 - mu0) * taking * won,
        )

        features = people.filter(regex=f"^(?:{self.features})$")
        features = features.astype(dict.fromkeys(features.select_dtypes(exclude="number"), "str"))
        frame, sent = pl.from_pandas(features), rng.random(self.rows) < self.treated
        engaged, bought = observe(rng, truth[: self.rows], sent.astype(int))
        log = frame[: self.rows].with_columns(
            arm=np.where(sent, "offer1", "none"), engaged=engaged, bought=bought
        )
        world = Simulation(
            log if self.engagement else log.drop("engaged"),
            frame[self.rows :],
            truth[: self.rows],
            truth[self.rows :],
            np.tile([1 - self.treated, self.treated], (self.rows, 1)),
        )
        return world, best_attainable(features, self.profit(truth)[:, 0])[self.rows :, None]


def best_attainable(features: pd.DataFrame, profit: Array) -> Array:
    """Nobody can predict the hidden facts fully, so the yardstick is trees cross-fitted to the truth."""
    labels = dict.fromkeys(features.select_dtypes(exclude="number"), "category")
    features, fold, scores = features.astype(labels), np.arange(len(profit)) % 4, np.zeros(len(profit))
    settings = {"eta": 0.07, "min_data": 40, "early_stopping": 20, "num_threads": 1, "verbose": -1}
    for k in range(4):
        training = np.flatnonzero(fold != k)
        fit, check = (
            lightgbm.Dataset(features.iloc[r], profit[r]) for r in np.split(training, [-len(training) // 8])
        )
        trees = lightgbm.train(settings, fit, 400, valid_sets=[check])
        scores[fold == k] = trees.predict(features[fold == k], num_threads=1)
    return scores


_CASH = {"cash": True, "cost": 0.06}
_NO_CLICK = {"engagement": False, "effect": 0.2, "cost": 0.2}
_HISTORY = "past_.*|last_.*"

TUNING = {
    "beef": RealCase("households", _HISTORY, ("next_beef > 0", "next_late > 0", "next_bulk > 0"), 30_000),
    "snacks": RealCase(
        "households",
        "past_.*",
        ("next_products > 0", "next_coupons > 0", "next_snacks > 0"),
        25_000,
        cost=0.12,
        treated=0.8,
    ),
    "yogurt-no-click": RealCase(
        "households", _HISTORY, ("next_cereal > 0", "next_lines > 0", "next_yogurt > 0"), 30_000, **_NO_CLICK
    ),
    "pizza-cash": RealCase(
        "households",
        _HISTORY,
        ("next_spend > 150", "next_saved > 10", "next_pizza > 0"),
        12_000,
        effect=0.5,
        **_CASH,
    ),
    "products": RealCase(
        "products",
        _HISTORY + "|department|brand|product_category",
        ("next_sold > 7", "next_pairs > 0", "next_deals > 0.6 * next_sold"),
        60_000,
        buy_rate=0.2,
        take_rate=0.3,
    ),
    "films": RealCase(
        "ggplot2movies/movies",
        r"year|length|budget|votes|r\d+|mpaa|Action|Animation|Documentary|Romance",
        ("Drama == 1", "Comedy == 1 | Short == 1", "rating > 6.5"),
        35_000,
    ),
    "films-reminder": RealCase(
        "ggplot2movies/movies",
        r"length|rating|r\d+|Action|Animation|Drama|Short",
        ("votes > 60", "year > 1985", "Comedy == 1"),
        30_000,
        take_rate=0.35,
        reminder=0.05,
        treated=0.75,
    ),
    "voters": RealCase(
        "stevedata/TV16",
        "state|age|female|racef|famincr|ideo|religimp|prayerfreq|angryracism|whiteadv|fearraces|racerare",
        ("votetrump == 1", "collegeed == 1", "churchatd > 2"),
        40_000,
        selection=0.2,
        buy_rate=0.25,
    ),
    "voters-small": RealCase(
        "stevedata/TV16",
        "state|age|racef|collegeed|pid7na|churchatd|l.*",
        ("bornagain == 1", "famincr > 5", "ideo < 3"),
        5_000,
        take_rate=0.8,
        effect=0.4,
    ),
    "counties": RealCase(
        "wooldridge/countymurders",
        "density|popul|perc1019|perc2029|percmale|rpcincmaint|rpcpersinc|year|statefips",
        ("murders > 1", "rpcunemins > 55", "percblack > 2"),
        20_000,
        selection=0.2,
    ),
    "batters": RealCase(
        "plyr/baseball",
        "stint|team|lg|g|ab|r|h|X2b|X3b|rbi|cs|bb|so|hbp",
        ("hr > 5", "sh > 1", "year > 1965"),
        12_000,
        selection=0.2,
        treated=0.7,
    ),
    "weather": RealCase(
        "nycflights13/weather",
        "origin|month|day|hour|temp|wind_dir|precip|visib",
        ("humid > 70", "wind_speed > 10", "pressure > 1018"),
        15_000,
        effect=0.4,
    ),
    "police-stops": RealCase(
        "carData/MplsStops",
        "lat|long|policePrecinct|neighborhood|MDC|gender",
        ("personSearch == 'YES'", "race == 'Black' | race == 'East African'", "problem == 'traffic'"),
        30_000,
        buy_rate=0.7,
        **_CASH,
    ),
    "rodents": RealCase(
        "ratdat/complete",
        "month|year|plot_id|hindfoot_length|plot_type|day",
        ("weight > 40", "sex == 'F'", "genus == 'Dipodomys' | genus == 'Peromyscus'"),
        20_000,
        buy_rate=0.3,
        effect=0.2,
    ),
    "workers-no-click": RealCase(
        "sampleSelection/nlswork",
        "year|birth_yr|age|race|grade|not_smsa|c_city|south|ind_code|occ_code|ttl_exp|hours|wks_work",
        ("ln_wage > 1.9", "msp == 1", "tenure > 2"),
        18_000,
        **_NO_CLICK,
    ),
    "mothers": RealCase(
        "wooldridge/labsup",
        "age|agefstm|black|hispan|hours|faminc|nonmomi|boy1st|boy2nd",
        ("educ > 12", "weeks > 20", "kids > 2"),
        20_000,
        treated=0.85,
    ),
    "pupils": RealCase(
        "mlmRev/star",
        "sch|gr|cltype|hdeg|clad|exp|trace|math|schtype|sx|birthq",
        ("read > 580", "eth == 'W'", "ses == 'F'"),
        16_000,
        selection=0.2,
    ),
    "patients-cash": RealCase(
        "Ecdat/DoctorContacts",
        "lc|idp|lpi|fmde|physlim|ndisease|linc|lfam|educdec|age|sex",
        ("mdu > 2", "black == False", "health == 'excellent'"),
        12_000,
        **_CASH,
    ),
    "ratings": RealCase(
        "dslabs/movielens",
        "year|genres|timestamp|userId",
        ("rating > 4", "year < 1995", "rating < 3.5"),
        60_000,
        selection=0.2,
        take_rate=0.4,
    ),
    "colleges": RealCase(
        "causaldata/scorecard",
        "state_abbr|unitid|year|count_not_working",
        ("count_working > 900", "pred_degree_awarded_ipeds > 1", "earnings_med < 32000"),
        28_000,
        buy_rate=0.15,
        effect=0.15,
    ),
}

UNSEEN = {
    "crashes": RealCase(
        "DAAG/nassCDS",
        "dvcat|weight|frontal|sex|ageOFocc|yearacc|yearVeh|occRole",
        ("injSeverity > 2", "seatbelt == 'belted'", "deploy == 1"),
        16_000,
        selection=0.2,
    ),
    "insurance": RealCase(
        "Ecdat/HI",
        "education|race|hispanic|experience|kidslt6|kids618|husby|region|wght",
        ("whi == 'yes'", "whrswk > 20", "hhi == 'yes'"),
        13_000,
        treated=0.7,
    ),
    "pharmacy-cash": RealCase(
        "Ecdat/VietNamI",
        "lnhhexp|age|sex|educ|injury|illdays|actdays|commune",
        ("pharvis > 0", "insurance == 0", "married == 1"),
        17_000,
        **_CASH,
    ),
    "elections": RealCase(
        "stevedata/anes_partytherms",
        "year|stateabb|therm_dem|therm_gop|age|urbanism|incomeperc|race4|polint|govt_.*",
        ("educat > 4", "distrust_govt > 2", "pid7 < 4"),
        20_000,
        selection=0.2,
        buy_rate=0.25,
    ),
    "opinions-no-click": RealCase(
        "stevedata/gss_abortion",
        "year|age|race|sex|partyid|relactiv|abdefect|abnomore|abhlth|abrape",
        ("educ > 13", "age > 0", "abpoor == 1"),
        40_000,
        **_NO_CLICK,
    ),
    "bird-strikes": RealCase(
        "openintro/birds",
        "opid|atype|phase_of_flt|num_engs|state|speed|sky|species",
        ("ac_mass < 4", "time_of_day == 'Day'", "height > 50"),
        12_000,
    ),
    "storms": RealCase(
        "dplyr/storms",
        "year|day|hour|lat|pressure|tropicalstorm_force_diameter",
        ("wind > 60", "long < -60", "month > 8"),
        11_000,
        selection=0.2,
        take_rate=0.7,
        effect=0.4,
    ),
    "doctors-reminder": RealCase(
        "COUNT/rwm5yr",
        "hospvis|year|age|female|married|hhninc|educ|self",
        ("docvis > 2", "outwork == 0", "kids == 1"),
        12_000,
        reminder=0.04,
        treated=0.75,
    ),
    "earners": RealCase(
        "AER/CPS1988",
        "wage|ethnicity|region|parttime",
        ("education > 15", "smsa == 'yes'", "experience < 12"),
        8_000,
    ),
    "lectures": RealCase(
        "lme4/InstEval", "s|d|studage|dept", ("y > 3", "service == 0", "lectage > 2"), 45_000, buy_rate=0.2
    ),
}
