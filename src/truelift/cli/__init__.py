"""The command line: parse, call the library, print. It imports the library only to run a command."""

from __future__ import annotations

import atexit
import ctypes
import errno
import gc
import io
import os
import platform
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from truelift.display import printable
from truelift.feedback import InputError, on_command_line

_M_ARENA_MAX = -8
_WRITE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF, errno.EPIPE)


def main() -> None:
    from truelift.cli import events, loop, main_job, papers, serving, studies  # noqa: F401 (they register the commands)
    from truelift.cli.app import app

    # The work is spread over threads of our own, and idle BLAS threads would only spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if platform.libc_ver()[0] == "glibc":  # With a heap for each thread, arrays keep asking for fresh pages.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    # Unwinding on a polite kill removes any half-written draft.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    wording, thresholds = on_command_line.set(True), gc.get_threshold()
    # Imports make millions of objects that live to the end. Collecting among them took a tenth of a job.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    try:
        with _standard_output():
            # A glob is one table here, so it must arrive whole.
            app(prog_name="truelift", windows_expand_args=False)
    except InputError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    finally:
        on_command_line.reset(wording)
        gc.set_threshold(*thresholds)


@contextmanager
def _standard_output() -> Iterator[None]:
    """Escape what its encoding lacks, and turn a failure to write it into a message."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            yield
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except OSError as error:
        if error.filename or error.errno not in _WRITE_FAULTS:  # Output files report their own faults.
            raise
        with suppress(OSError):  # Python would otherwise try again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:  # The reader has had enough, as `head` does.
            sys.exit(1)
        raise InputError(
            f"Cannot write to standard output: {error.strerror}. Free some space, or redirect it elsewhere."
        ) from error
