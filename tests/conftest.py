import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import needs
import numpy as np
import polars as pl
import pytest
import servers

import truelift as tl
from truelift import cli
from truelift.accounts import Accounts
from truelift.menu import Menu

SHOP = {"treatment": "group", "engagement": "redeemed", "outcome": "bought", "id": "customer"}
SIMULATED = {"treatment": "arm", "engagement": "engaged", "outcome": "bought"}
COUPON = tl.Coupon(margin=20, cost=8)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("takes many fits, so `make test-all` runs it")


def flags(roles):
    return [word for role, column in roles.items() for word in (f"--{role}", column)]


def counted_log(cells):
    """A log with no features, from counts of (sent, engaged, bought)."""
    rows = np.repeat(list(cells), list(cells.values()), axis=0)
    return pl.DataFrame(rows, schema=["arm", "engaged", "bought"], orient="row")


def table_a(treated=1000, controls=1000):
    sent = {(1, 0, 0): 0.6, (1, 0, 1): 0.1, (1, 1, 0): 0.05, (1, 1, 1): 0.25}
    unsent = {(0, 0, 1): 0.25, (0, 0, 0): 0.75}
    return counted_log(
        {cell: round(share * treated) for cell, share in sent.items()}
        | {cell: round(share * controls) for cell, share in unsent.items()}
    )


def covers(estimate, truth):
    return estimate.low <= truth <= estimate.high


def true_money(incentive, means):
    """What each send earns and costs, from the true means."""
    return Accounts(incentive, Menu(list("abcdef"[: means.offers]))).money(means, {})


@pytest.fixture(scope="session")
def shop():
    return tl.shop(12_000, audience=2_000, seed=1)


@pytest.fixture(scope="session")
def campaign(shop):
    return tl.Campaign(shop.log, **SHOP)


@pytest.fixture(scope="session")
def model(campaign):
    return tl.fit(campaign)


@pytest.fixture(scope="session")
def saved(shop, model, tmp_path_factory):
    """A folder with the shop's log, audience and model."""
    folder = tmp_path_factory.mktemp("shop")
    shop.log.write_csv(folder / "log.csv")
    shop.audience.write_csv(folder / "audience.csv")
    model.save(folder / "model.truelift")
    return folder


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("TRUELIFT_DATA"):
        pytest.skip("set TRUELIFT_DATA to a folder of the public data")
    return Path(os.environ["TRUELIFT_DATA"])


@pytest.fixture(scope="session")
def postgres():
    needs.skip_for(needs.lacks_postgres())
    with servers.Postgres() as server:
        yield server


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command line in this process."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["truelift", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return Done(stop.value.code or 0, *capsys.readouterr())

    return run


def leaves(tree):
    """Every value in some JSON, in order."""
    if isinstance(tree, dict | list | tuple):
        return [
            leaf for branch in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(branch)
        ]
    return [tree]
