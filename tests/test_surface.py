"""Every public name is documented, every example runs, and messages name settings that exist."""

import ast
import dataclasses
import doctest
import importlib
import inspect
import re
from pathlib import Path

import matplotlib
import needs
import numpy as np
import polars as pl
import pytest
import typer
from conftest import SHOP
from matplotlib import pyplot

import truelift as tl
from truelift.cli import events, loop, main_job, papers, serving, studies  # noqa: F401 (they register the commands)
from truelift.cli.app import app
from truelift.datasets.simulator import Scenario, simulate
from truelift.feedback import worded

PACKAGE = Path(tl.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in sorted(PACKAGE.rglob("*.py"))
}
DOCUMENTED = ast.Module | ast.ClassDef | ast.FunctionDef
NETWORK = re.compile(r"\b(CFMTL|GCI|NCF|cf-mtl|gci)\b")
# Users are given these, and never construct them.
RESULTS = (
    "Backtest Readout Result Model Plan Policy Decision Estimate Evaluation Report Strata OfferStrata Rules "
    "Diagnostics Comparison Power Prices AdPrice Prepared"
)


def docstrings_with_examples():
    for module, tree in MODULES.items():
        for node in ast.walk(tree):
            if isinstance(node, DOCUMENTED) and ">>>" in (text := ast.get_docstring(node) or ""):
                yield pytest.param(module, text, id=f"{module}.{getattr(node, 'name', '')}")


@pytest.fixture(scope="module")
def given():
    """The names that docs/api.md says the examples take as given."""
    shop = tl.shop(4000, audience=1000)
    campaign = tl.Campaign(shop.log, **SHOP)
    names = {
        "shop": shop,
        "campaign": campaign,
        "model": tl.fit(campaign),
        "coupon": tl.Coupon(margin=20, cost=8),
    }
    return {"tl": tl, "np": np, "pl": pl, **names}


@pytest.mark.parametrize(("module", "text"), list(docstrings_with_examples()))
def test_the_example_runs(module, text, given, tmp_path, monkeypatch):
    example = doctest.DocTestParser().get_doctest(text, {}, module, None, 0)
    code = "".join(step.source for step in example.examples)
    if NETWORK.search(code):
        needs.skip_for(needs.NO_TORCH)
    example.globs = vars(importlib.import_module(module)) | given
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed = runner.run(example, out=report.append).failed
    pyplot.close("all")
    assert not failed, "".join(report)


def parameters(thing):
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return {}
    return {name: value for name, value in inspect.signature(thing).parameters.items() if name != "self"}


def surface():
    public = {name: getattr(tl, name) for name in tl.__all__ if callable(getattr(tl, name))}
    # A chart may be given the axes to draw on. The module's other functions are its helpers.
    charts = {
        f"charts.{name}": function
        for name, function in inspect.getmembers(tl.charts, inspect.isfunction)
        if not name.startswith("_") and getattr(parameters(function).get("ax"), "default", ...) is None
    }
    return public | charts | {"simulate": simulate, "Scenario": Scenario}


def described(text):
    """The names under `Args:` and `Attributes:`."""
    sections = re.findall(r"^(?:Args|Attributes):\n((?:(?: .*)?\n)+)", text + "\n", re.MULTILINE)
    entries = re.findall(r"^ {4}([\w*]+(?:, [\w*]+)*)(?: \(.*?\))?:\s", "".join(sections), re.MULTILINE)
    return {name.lstrip("*") for entry in entries for name in entry.split(", ")}


def gaps(name, thing):
    """What a public name's docstring lacks."""
    sources = thing.__mro__[:-1] if dataclasses.is_dataclass(thing) else [thing]
    text = "\n".join(inspect.cleandoc(source.__doc__ or "") for source in sources)
    if inspect.isclass(thing) and inspect.isfunction(thing.__init__):
        text += "\n" + inspect.cleandoc(thing.__init__.__doc__ or "")
    if not thing.__doc__ or thing.__doc__.startswith(f"{name}("):  # A dataclass makes up one like that.
        return ["a docstring"]
    if name in RESULTS.split():
        real = {*dir(thing), *parameters(thing)}
        return [
            f"the attribute {attribute} that it describes" for attribute in sorted(described(text) - real)
        ]
    lacks = [parameter for parameter in parameters(thing) if parameter not in described(text)]
    if not inspect.isclass(thing) and "\nReturns:\n" not in text:
        lacks.append("Returns")
    return lacks if re.search(r"\nExamples:\n.*>>> ", text, re.DOTALL) else [*lacks, "Examples"]


def test_every_public_name_gives_its_parameters_its_result_and_an_example():
    found = {name: gaps(name, thing) for name, thing in surface().items()}
    lines = [f"{name} lacks {', '.join(lacks)}" for name, lacks in found.items() if lacks]
    assert "charts.qini" in found
    assert not lines, "\n" + "\n".join(lines)


def flags_in_messages():
    """Each flag that a string in the source mentions, with the module and the text."""
    for module, tree in MODULES.items():
        docstrings = {
            node.body[0].value
            for node in ast.walk(tree)
            if isinstance(node, DOCUMENTED) and ast.get_docstring(node)
        }
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                for flag in re.findall(r"(?<![\w-])--[a-z]+(?:-[a-z]+)*", node.value):
                    yield module, flag, node.value


def test_every_flag_in_a_message_is_on_some_command():
    group = typer.main.get_command(app)
    real = {
        flag
        for command in (group, *group.commands.values())
        for option in command.params
        for flag in option.opts
    }
    mentioned = {(module, flag) for module, flag, _ in flags_in_messages()}
    assert len(mentioned) > 50
    assert [(module, flag) for module, flag in mentioned if flag not in {*real, "--help"}] == []


def test_every_flag_in_a_librarys_message_is_an_argument_to_a_python_caller(model, campaign):
    rules = tl.rules(model, campaign, tl.Coupon(margin=20, cost=8))
    takers = [thing for name, thing in surface().items() if name not in RESULTS.split()] + [rules.sql]
    arguments = {name for taker in takers for name in parameters(taker)}
    for module, flag, text in flags_in_messages():
        if not module.startswith("truelift.cli"):
            assert flag not in worded(text), (module, text)
            home, name = re.match(r"`?(?:([A-Z]\w+)\()?(\w+)", worded(flag)).groups()
            assert name in (parameters(getattr(tl, home)) if home else arguments), (module, flag)


@pytest.mark.parametrize(
    ("message", "in_python"),
    [
        ("Use --ignore 'a,b'.", "Use ignore=['a', 'b']."),
        ("Give --goal min, or --accept-shift.", "Give goal='min', or accept_shift=True."),
        ("Give --engagement click.", "Give engagement='click'."),
        ("Give --revenue COLUMN, or --per-user 1.", "Give revenue=..., or Budget(per_user=1)."),
        ("Give --label conversion=WORD.", "Give labels={'conversion': WORD}."),
        ("Column 'a --id b' needs --send-cost.", "Column 'a --id b' needs `send_cost`."),
    ],
)
def test_a_message_is_worded_for_python(message, in_python):
    assert str(tl.InputError(message)) == in_python


def test_one_fault_names_the_argument_in_python_and_the_flag_on_the_command_line(command):
    with pytest.raises(tl.InputError, match=r"^`base_rate`"):
        tl.power(2, precision=0.01)
    assert command("power", "--base-rate", 2, "--precision", "1%").err.startswith("Error: --base-rate")
