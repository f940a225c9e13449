"""Runs the examples of the docs. As a program, it rewrites the outputs and charts of the pages named, or all.

A page's `bash` and `python` blocks run in order, in a copy of the demo's folder. What a block gave is shown
below it, under one of these comments:

    <!-- output -->   and a text block: its standard output
    <!-- refusal -->  and a text block: the error with which it must stop
    <!-- chart -->    and an image: the figure that it drew

`<!-- output: Rules | Held-out -->` keeps only the paragraphs that start so. `<!-- output, varies -->` is for
words that depend on the fit, and only the first line of each paragraph is then compared.
"""

import contextlib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import matplotlib
import needs
from matplotlib import pyplot

from truelift import cli

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PART = re.compile(
    r"^```(?P<language>bash|python)\n(?P<code>.*?)^```"
    r"|^<!-- (?P<kind>output|refusal)(?P<varies>, varies)?(?:: (?P<starts>[^\n]*))? -->\n"
    r"```text\n(?P<text>.*?)^```"
    r"|^<!-- chart -->\n!\[[^\]]+\]\((?P<image>[^)]+)\)",
    re.MULTILINE | re.DOTALL,
)
NETWORK = re.compile(r"\b(CFMTL|GCI|NCF)\b|--method (cf-mtl|gci)|--learner ncf|truelift reproduce")
FIGURE = re.compile(r"[-+]?\d(?:[\d,.]*\d)?(?:e[-+]?\d+)?%?")
WIDTH = 90


@dataclass
class Printed:
    status: int = 0
    out: str = ""
    err: str = ""


def captured(action):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            action()
        except SystemExit as stop:
            status = stop.code or 0
    return Printed(status, out.getvalue(), err.getvalue())


def run_bash(code):
    """Plain `truelift` commands run in this process, which saves starting Python for each."""
    lines = code.replace("\\\n", " ").strip().splitlines()
    if not all(re.fullmatch(r"truelift [^$|&;<>`]*", line) for line in lines):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        done = subprocess.run(
            ["bash", "-ec", code], env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        return Printed(done.returncode, done.stdout, done.stderr)
    so_far = Printed()
    for line in lines:
        with mock.patch.object(sys, "argv", shlex.split(line, comments=True)):
            printed = captured(cli.main)
        so_far = Printed(printed.status, so_far.out + printed.out, so_far.err + printed.err)
        if printed.status:
            break
    return so_far


def lack(code):
    """What a block needs that is not installed, if anything."""
    if "pyspark" in code:
        return needs.lacks_package("pyspark") or needs.lacks_java()
    return needs.NO_TORCH if NETWORK.search(code) else None


def results(text, on_lack):
    """Run a page in the working directory. Yields each place that shows a result, and the text or figure."""
    matplotlib.use("Agg")
    parts, names, printed = list(PART.finditer(text)), {}, Printed()
    for part, following in zip(parts, [*parts[1:], None], strict=True):
        if not part["code"]:
            yield part, (pyplot.gcf() if part["image"] else excerpt(printed, part))
            continue
        if missing := lack(part["code"]):
            on_lack(missing)
            continue
        pyplot.close("all")
        if part["language"] == "bash":
            printed = run_bash(part["code"])
        else:
            printed = captured(lambda code=part["code"]: exec(code, names))
        expected = 2 if following and following["kind"] == "refusal" else 0
        assert printed.status == expected, part["code"] + printed.err
    pyplot.close("all")


def excerpt(printed, place):
    """The paragraphs that a place asks for, with prose wrapped as a terminal would."""
    paragraphs = (printed.out if place["kind"] == "output" else printed.err).strip("\n").split("\n\n")
    if place["starts"]:
        starts = tuple(place["starts"].split(" | "))
        paragraphs = [paragraph for paragraph in paragraphs if paragraph.startswith(starts)]
        assert len(paragraphs) >= len(starts), f"Not all of {starts} are in:\n{printed.out}"
    assert any(paragraphs), f"Nothing was printed for {place[0]}"
    lines = "\n\n".join(paragraphs).splitlines()
    wrap = textwrap.TextWrapper(WIDTH, break_on_hyphens=False).fill
    return "".join(f"{line if line.startswith('  ') else wrap(line)}\n" for line in lines)


def shape(text, varies=False):
    """The words of an output, without its figures or its spacing."""
    if varies:
        text = "\n".join(paragraph.splitlines()[0] for paragraph in text.strip().split("\n\n"))
    return FIGURE.sub("#", text).split()


def make_demo(folder):
    printed = run_bash(f"truelift demo --out {shlex.quote(str(folder))}")
    assert printed.status == 0, printed.err
    return folder


def rewrite(page):
    text, edits = page.read_text(encoding="utf-8"), []
    for place, result in results(text, on_lack=lambda missing: print(f"  Skipped a block that {missing}")):
        if place["image"]:
            with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "truelift"}):
                result.savefig(page.parent / place["image"], metadata={"Date": None})
        else:
            edits.append((*place.span("text"), result))
    for start, end, result in reversed(edits):
        text = text[:start] + result + text[end:]
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        demo = make_demo(Path(scratch, "demo"))
        for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
            if any(not part["code"] for part in PART.finditer(page.read_text(encoding="utf-8"))):
                print(page.name)
                with contextlib.chdir(shutil.copytree(demo, Path(scratch, page.stem))):
                    rewrite(page)
