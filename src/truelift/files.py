"""Outputs that appear whole or not at all."""

from __future__ import annotations

import errno
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, TypeAlias

from truelift.feedback import InputError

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
        for draft, path in pending:
            draft.replace(path)
    finally:
        _pending.reset(token)
        for draft, _ in pending:
            with suppress(OSError):
                draft.unlink()


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is completely written."""
    target = Path(path).expanduser().resolve()
    draft = target.with_name(f".{target.name[:80]}.{secrets.token_hex(4)}.partial")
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
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Nothing was replaced. "
            "Free some space, or choose another output path."
        ) from error


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def refuse_overwrite(outputs: Iterable[PathLike], inputs: Iterable[PathLike]) -> None:
    """Stop where writing an output would destroy an input."""
    sources = [path for source in inputs if (path := Path(source).expanduser()).exists()]
    for output in (Path(path).expanduser() for path in outputs):
        if output.exists() and any(output.samefile(source) for source in sources):
            raise InputError(f"{output} is also an input. Choose another path for the output.")
