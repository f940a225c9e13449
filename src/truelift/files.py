"""Outputs that appear whole or not at all."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, TypeAlias

from truelift.feedback import InputError, quoted

PathLike: TypeAlias = str | os.PathLike[str]

_pending: ContextVar[list[tuple[Path, Path]] | None] = ContextVar("pending", default=None)


@contextmanager
def together() -> Iterator[list[tuple[Path, Path]]]:
    """Hold back every file written inside, and put them in place only once all are complete."""
    if (outer := _pending.get()) is not None:
        yield outer
        return
    pending: list[tuple[Path, Path]] = []
    token = _pending.set(pending)
    try:
        yield pending
        _put_in_place(pending)
    finally:
        _pending.reset(token)
        _remove(draft for draft, _ in pending)


def _put_in_place(pending: list[tuple[Path, Path]]) -> None:
    """Move every draft to its path. If one cannot be moved, those before it get their earlier files back."""
    earlier: dict[Path, Path] = {}
    moved: list[Path] = []
    try:
        for _, path in pending[:-1]:  # Nothing can fail after the last.
            if path.exists() and path not in earlier:
                earlier[path] = _hidden(path, "earlier")
                shutil.copy2(path, earlier[path])
        for draft, path in pending:
            draft.replace(path)
            moved.append(path)
    except BaseException as error:
        stuck = [done for done in dict.fromkeys(moved) if not _undo(done, earlier.pop(done, None))]
        if isinstance(error, OSError):
            raise _unwritable(path, error, stuck) from error
        raise
    finally:
        _remove(earlier.values())


def _undo(path: Path, earlier: Path | None) -> bool:
    try:
        if earlier:
            earlier.replace(path)
        else:
            path.unlink()
    except OSError:
        return False
    return True


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def _hidden(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name[:80]}.{secrets.token_hex(4)}.{suffix}")


def _unwritable(path: PathLike, error: OSError, stuck: Sequence[Path] = ()) -> InputError:
    state = "Nothing was replaced."
    if stuck:
        names = quoted(path.name for path in stuck)
        state = f"{names} could not be put back; any earlier copy is beside it, hidden, ending in .earlier."
    fix = (
        "Close it if it is open in another program, such as Excel, and check its permissions"
        if isinstance(error, PermissionError)
        else "Free some space"
    )
    return InputError(
        f"Cannot write {path}: {error.strerror or error}. {state} {fix}, or choose another output path."
    )


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is completely written."""
    if "://" in str(path):
        raise InputError(f"Only a table can go into a database. Give a file in place of {path}.")
    target = Path(path).expanduser().resolve()
    draft = _hidden(target, "partial")
    try:
        with together() as pending:
            if target.is_dir():
                raise IsADirectoryError(errno.EISDIR, "it is a folder")
            target.parent.mkdir(parents=True, exist_ok=True)
            pending.append((draft, target))
            with draft.open("xb") as file:
                if target.exists():
                    draft.chmod(target.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise _unwritable(path, error) from error


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def refuse_overwrite(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Stop where writing an output would destroy an input. None is a path that was not given."""
    sources = list(filter(None, inputs))
    for output in filter(None, outputs):
        if any(_is_same(output, source) for source in sources):
            raise InputError(f"{output} is also an input. Choose another path for the output.")


def _is_same(first: PathLike, second: PathLike) -> bool:
    """Either may be a database's URL."""
    with suppress(OSError):
        return Path(first).expanduser().samefile(Path(second).expanduser())
    return "://" in str(first) and first == second
