"""The command line: parse, call the library, print. It imports the library only to run a command."""

from __future__ import annotations

import os
import signal
import sys

from truelift.feedback import InputError


def main() -> None:
    from truelift.cli import main_job, papers, studies  # noqa: F401 (they register the commands)
    from truelift.cli.app import app

    # The work is spread over threads of our own, and idle BLAS threads would only spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Unwinding on a polite kill removes any half-written draft.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="truelift")
    except InputError as error:
        from truelift.display import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
