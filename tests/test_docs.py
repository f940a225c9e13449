"""Every `bash` and `python` block of the docs runs, in a folder where the demo has."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import needs
import pytest

import truelift as tl
from truelift.cli.app import app

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(bash|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
NETWORK = re.compile(r"\b(CFMTL|GCI|NCF)\b|--method (cf-mtl|gci)|--learner ncf|truelift reproduce")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    subprocess.run(["truelift", "demo", "--out", folder], env=ENVIRONMENT, check=True)
    return folder


@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda p: p.name
)
def test_the_examples_run(page, demo, tmp_path, monkeypatch, request):
    if "$(truelift fetch" in page.read_text():
        request.getfixturevalue("data")
    monkeypatch.chdir(shutil.copytree(demo, tmp_path / "demo"))
    monkeypatch.setenv("MPLBACKEND", "Agg")
    names = {}
    for language, code in BLOCK.findall(page.read_text()):
        if NETWORK.search(code):
            needs.skip_for(needs.NO_TORCH)
        if "pyspark" in code:
            needs.skip_for(needs.lacks_package("pyspark") or needs.lacks_java())
        if language == "python":
            exec(code, names)
        else:
            done = subprocess.run(["bash", "-ec", code], env=ENVIRONMENT, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr


def test_every_command_and_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    commands = [command.callback.__name__ for command in app.registered_commands]
    assert [name for name in commands if f"`{name}`" not in (ROOT / "docs/reference.md").read_text()] == []
    assert [
        name for name in tl.__all__ if not re.search(rf"[.`]{name}\b", text) or not getattr(tl, name)
    ] == []
