"""What some tests need beyond the package. Run as a program, it fails if any of it is missing."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


def lacks_package(name):
    return None if find_spec(name) else f"needs {name}, which `make test-all` installs"


def lacks_java():
    """It is run, since macOS has a `java` even where Java is not installed."""
    home = os.environ.get("JAVA_HOME")
    program = shutil.which("java", path=Path(home, "bin") if home else None)
    banner = subprocess.run([program, "-version"], capture_output=True, text=True).stderr if program else ""
    version = re.search(r'version "(\d+)', banner)
    return None if version and int(version[1]) >= 17 else "needs Java 17 or later, for Spark"


def lacks_chromium():
    return None if shutil.which("chromium") or shutil.which("google-chrome") else "needs Chromium"


def postgres_programs():
    """The folder of PostgreSQL's server, which Debian keeps off the path."""
    found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    return next((Path(program).resolve().parent for program in found if program), None)


def lacks_postgres():
    return None if postgres_programs() else "needs PostgreSQL's server"


def skip_for(lack):
    if lack:
        pytest.skip(lack)


NO_TORCH = lacks_package("torch")
torch = pytest.mark.skipif(bool(NO_TORCH), reason=str(NO_TORCH))

if __name__ == "__main__":
    lacks = [
        *map(lacks_package, ("torch", "pyspark", "playwright")),
        lacks_java(),
        lacks_chromium(),
        lacks_postgres(),
    ]
    sys.exit("\n".join(f"The full suite {lack}." for lack in lacks if lack) or 0)
