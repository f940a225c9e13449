"""The files that a folder or a glob stands for, and the columns that their paths hold."""

from __future__ import annotations

import glob
import re
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from truelift.feedback import InputError

TEXT = (".csv", ".tsv", ".tab", ".txt", ".psv", ".dat", ".data", ".rating")
EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
_TABLE_LOGS = {"Delta Lake": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json*"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def extension(path: Path) -> str:
    """The suffix that names the format: `.csv` for `LOG.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(source: Path) -> list[Path]:
    """The files of a path, a folder or a glob, in the order of their paths."""
    if source.exists() and not source.is_dir():
        return [source]
    matches = [source] if source.exists() else map(Path, glob.glob(str(source), recursive=True))  # noqa: PTH207
    found = {path for match in matches for path in (_tables_in(match) if match.is_dir() else [match])}
    _refuse_table_formats(source, [path for path in found if extension(path) in PARQUET])
    paths = sorted(path for path in found if extension(path) or not _hidden(path.name))
    if not paths:
        raise InputError(f"There is no table at {source}. Check the path.")
    return paths


def _hidden(name: str) -> bool:
    return name[0] in "._"


def _tables_in(folder: Path) -> list[Path]:
    return [
        path
        for path in folder.rglob("*")
        if extension(path) in TEXT + PARQUET
        and path.is_file()
        and not any(map(_hidden, path.relative_to(folder).parts))
    ]


def _refuse_table_formats(source: Path, paths: list[Path]) -> None:
    """These keep the files of deleted and replaced rows, and only their log says which are current."""
    for folder in sorted(
        {above for parent in {p.parent for p in paths} for above in (parent / "_").resolve().parents}
    ):
        for name, log in _TABLE_LOGS.items():
            if any(folder.glob(log)):
                raise InputError(
                    f"{source} holds files of the {name} table at {folder}, among which are its deleted "
                    f"and replaced rows. Export the current rows to Parquet, or read them with a {name} "
                    "reader such as Spark's and give that DataFrame in Python."
                )


def partition_columns(source: Path, paths: list[Path]) -> dict[str, list[str | None]]:
    """Each file's value, as text, for each folder named `key=value` below the source."""
    fixed = takewhile(lambda step: source.exists() or not re.search(r"[*?[]", step), source.parts)
    depth = len(list(fixed))
    pairs = [dict(step.split("=", 1) for step in path.parts[depth:-1] if "=" in step[1:]) for path in paths]
    return {
        unquote(key): [
            None if (value := pair.get(key, _NULL_PARTITION)) == _NULL_PARTITION else unquote(value)
            for pair in pairs
        ]
        for key in dict.fromkeys(key for pair in pairs for key in pair)
    }
