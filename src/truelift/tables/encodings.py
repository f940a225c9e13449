"""The bytes of a text file, and the encoding that they are in."""

from __future__ import annotations

import gzip
import re
from itertools import islice
from pathlib import Path
from typing import IO

from truelift.feedback import InputError, notice, quoted

_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949"),
)
_BLOCK = 2**20
_SAMPLE_BLOCKS = 4
_PLAIN_BYTES = 30
_FIELD_ENDS = "[,;\t\r\n]"


def open_bytes(path: Path) -> IO[bytes]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]


def text_encoding(path: Path, given: str | None) -> str:
    """The encoding that was given, or else the one detected. Any but UTF-8 is named in a notice."""
    import chardet

    if given:
        try:
            "".encode(given)
        except (LookupError, UnicodeError):
            raise InputError(f"--encoding {given} is unknown. Try utf-8 or cp1250.") from None
        return given
    sample = _sample(path)
    encoding = chardet.detect(
        sample, include_encodings=_ENCODINGS, no_match_encoding=None, compat_names=False
    )["encoding"]
    if not encoding:
        raise InputError(f"{path} is not text in a usual encoding. Name it with --encoding.")
    if not encoding.startswith("utf-8"):
        cells = dict.fromkeys(re.split(_FIELD_ENDS, sample.decode(encoding, "ignore")))
        shown = sorted(filter(None, cells), key=str.isascii)[:3]
        notice(
            f"{path} is read as {encoding} text, as in {quoted(shown)}. If that is garbled, name the "
            "right encoding with --encoding."
        )
    return encoding


def _sample(path: Path) -> bytes:
    """The start of the header, and the distinct cells that are not ASCII, however late they come."""
    with open_bytes(path) as file:
        head = file.read(_BLOCK)
        if head.count(b"\0") > len(head) / 100:  # Wide characters cannot be cut into cells as bytes.
            return head
        file.seek(0)
        blocks = iter(lambda: file.read(_BLOCK) + file.readline(), b"")
        telling = b"".join(islice((block for block in blocks if not block.isascii()), _SAMPLE_BLOCKS))
    plain = (cell for cell in re.split(_FIELD_ENDS.encode(), head[:_PLAIN_BYTES]) if cell.isascii())
    cells = dict.fromkeys(re.split(_FIELD_ENDS.encode(), telling))
    # Amounts that differ only in their digits say one thing, and are counted once.
    distinct = {cell.translate(None, b"0123456789"): cell for cell in cells if not cell.isascii()}
    return b"".join(cell + b"\n" for cell in (b",".join(plain), *distinct.values())) if distinct else b""
