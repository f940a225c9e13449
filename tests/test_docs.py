"""Every `bash` and `python` block of the docs runs, and gives what the page shows, figures aside."""

import pkgutil
import re
import shutil

import manual
import needs
import pytest
from manual import PAGES, ROOT, shape

import truelift as tl
from truelift.cli import events, loop, main_job, papers, serving, studies  # noqa: F401 (they register the commands)
from truelift.cli.app import app

TEXTS = {page: page.read_text(encoding="utf-8") for page in PAGES}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return manual.make_demo(tmp_path_factory.mktemp("demo"))


@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if manual.PART.search(TEXTS[page])], ids=lambda p: p.name
)
@pytest.mark.slow
def test_the_examples_give_what_the_page_shows(page, demo, tmp_path, monkeypatch, request):
    if re.search(r"^```bash\n[^`]*\$(\(truelift fetch|TRUELIFT_DATA)", TEXTS[page], re.MULTILINE):
        request.getfixturevalue("data")
    monkeypatch.chdir(shutil.copytree(demo, tmp_path / "demo"))
    for place, result in manual.results(TEXTS[page], on_lack=pytest.skip):
        if place["image"]:
            assert any(ax.has_data() for ax in result.axes), place[0]
            assert (page.parent / place["image"]).exists(), "Run `make manual`."
        else:
            varies = bool(place["varies"])
            assert shape(result, varies) == shape(place["text"], varies), f"Run `make manual`. Now:\n{result}"


def test_outputs_are_compared_by_their_words_alone():
    shown = "Send to 1,200 (30.0%).\n  Profit  -3.5 to 12"
    assert shape(shown) == shape("Send to 98 (7%).\n  Profit  1e-05 to +1,012.25")
    assert shape(shown) != shape(shown.replace("Send", "Do not send"))


def test_no_output_is_written_by_hand():
    for page, text in TEXTS.items():
        shown = sum(not part["code"] for part in manual.PART.finditer(text))
        assert len(re.findall(r"<!-- (?:output|refusal|chart)", text)) == shown, page.name


def test_every_command_and_public_name_is_documented():
    commands = [command.callback.__name__ for command in app.registered_commands]
    assert [name for name in commands if f"`{name}`" not in TEXTS[ROOT / "docs/reference.md"]] == []
    listed = re.findall(r"^::: (\S+)", TEXTS[ROOT / "docs/api.md"], re.MULTILINE)
    described = [pkgutil.resolve_name(name) for name in listed]
    assert [name for name in tl.__all__ if getattr(tl, name) not in described] == []


@needs.torch
def test_the_code_that_the_papers_page_points_to_exists():
    names = re.findall(
        r"`([a-z_]+(?:\.\w+)+)`", TEXTS[ROOT / "docs/papers.md"].partition("## Where everything is")[2]
    )
    assert names
    assert all(pkgutil.resolve_name(f"truelift.{name}") for name in names)
