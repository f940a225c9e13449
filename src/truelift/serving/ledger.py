"""The record of a live campaign, in SQLite or PostgreSQL: every decision, and the totals that limits go by.

Each batch of decisions is one transaction, which first takes the lock on the totals. So any number of
processes may share a ledger, and an answer is on disk before it is given.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from truelift.feedback import InputError
from truelift.tables.locations import Location

T = TypeVar("T")
FORMAT = 1
_WAIT_SECONDS, _AT_ONCE = 3, 500
_TABLES = (
    "CREATE TABLE IF NOT EXISTS {state} (one INTEGER PRIMARY KEY, format INTEGER NOT NULL, content TEXT NOT "
    "NULL)",
    "CREATE TABLE IF NOT EXISTS {people} (person BIGINT PRIMARY KEY, sent INTEGER, planned INTEGER, seen "
    "INTEGER)",
    """CREATE TABLE IF NOT EXISTS {decisions} (
        number BIGINT PRIMARY KEY, request_id TEXT NOT NULL, slot INTEGER NOT NULL, at DOUBLE PRECISION NOT
        NULL, answer TEXT NOT NULL, details TEXT, spend DOUBLE PRECISION NOT NULL, certain DOUBLE PRECISION
        NOT NULL, spend_group TEXT, settled INTEGER NOT NULL, outcome TEXT, UNIQUE (request_id, slot))""",
)


class Unreachable(InputError):
    """The ledger could not be read or written."""


class Entry(NamedTuple):
    """One decision.

    Attributes:
        number: Its place among all, from 1.
        slot: Its place among those of its request, from 0.
        at: In seconds since 1970.
        answer: As it was given, in JSON.
        details: In JSON: the row, and what the model expected of it. None once that has been forgotten.
        spend: What it counts for in the totals, of which the cost of sending is `certain`.
        spend_group: The total of its group, if it has one.
        settled: 1 once the spend is a real one.
        outcome: In JSON, what the person was reported to have done.
    """

    number: int
    request_id: str
    slot: int
    at: float
    answer: str
    details: str | None
    spend: float
    certain: float
    spend_group: str | None
    settled: int
    outcome: str | None


class Ledger:
    """A file's path, or a database's URL. After its `#`, a name tells several ledgers there apart."""

    def __init__(self, place: str, *, create: bool = True) -> None:
        location = Location.of(place if "#" in place else f"{place}#truelift")
        if location and location.engine == "duckdb":
            raise InputError(
                "A ledger is a SQLite file, or in PostgreSQL. Give a path, or a postgresql:// URL."
            )
        self._location = location or Location("sqlite", f"/{place}", "truelift", replaces=False)
        self.file, self.name = self._location.file, str(location or place)
        if self.file and not create and not self.file.is_file():
            raise InputError(f"There is no ledger {self.file}. Check the path.")
        name = self._location.name
        self._tables = {
            table: self._location.identifier(f"{name}_{table}") for table in ("state", "people", "decisions")
        }
        self._connection: Any = None
        self._errors: tuple[type[Exception], ...] = (sqlite3.Error, OSError)

    def open(self, first: dict[str, Any]) -> None:
        """Make its tables, with this `first` state, unless they are there."""

        def create() -> None:
            if not self.file:  # Two processes must not both make them.
                self.execute("SELECT pg_advisory_xact_lock(hashtext('truelift'))")
            for table in _TABLES:
                self.execute(table)
            self.execute(
                "INSERT INTO {state} VALUES (1, ?, ?) ON CONFLICT DO NOTHING", FORMAT, json.dumps(first)
            )

        self._attempt(create, writing=True)

    def change(self, work: Callable[[dict[str, Any]], T]) -> T:
        """One transaction, in which `work` may change the state and call `execute`. It may be run twice."""

        def changing() -> T:
            result = work(state := self._state(" FOR UPDATE" * (not self.file)))
            self.execute("UPDATE {state} SET content = ?", json.dumps(state))
            return result

        return self._attempt(changing, writing=True)

    def read(self, work: Callable[[dict[str, Any]], T]) -> T:
        """The same for work that changes nothing, on one snapshot. It holds no writer up."""
        return self._attempt(lambda: work(self._state("")), writing=False)

    def _state(self, lock: str) -> dict[str, Any]:
        version, content = self.execute(f"SELECT format, content FROM {{state}}{lock}").fetchone()
        if version > FORMAT:
            raise InputError(f"{self.name} is from a newer truelift. Upgrade to open it.")
        return json.loads(content)

    def execute(self, statement: str, *values: object) -> Any:
        return self._connection.execute(self._sql(statement), values)

    def execute_each(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        if rows:
            self._connection.cursor().executemany(self._sql(statement), rows)

    def select_among(self, statement: str, keys: Sequence[object]) -> Iterator[tuple[Any, ...]]:
        """The rows of a statement that ends in `IN`, for these keys."""
        for start in range(0, len(keys), _AT_ONCE):
            some = keys[start : start + _AT_ONCE]
            yield from self.execute(f"{statement} ({', '.join('?' * len(some))})", *some).fetchall()

    def entries(self) -> Iterator[list[Entry]]:
        """Every decision in order, some at a time. Call it within `read`."""
        last, statement = 0, "SELECT * FROM {decisions} WHERE number > ? ORDER BY number LIMIT 50000"
        while some := [Entry(*row) for row in self.execute(statement, last).fetchall()]:
            yield some
            last = some[-1].number

    def close(self) -> None:
        connection, self._connection = self._connection, None
        with suppress(*self._errors):
            if connection:
                connection.close()

    def _sql(self, statement: str) -> str:
        if self.file:
            return statement.format_map(self._tables)
        return statement.replace("?", "%s").format_map(
            {k: name.replace("%", "%%") for k, name in self._tables.items()}
        )

    def _attempt(self, work: Callable[[], T], *, writing: bool) -> T:
        """A server's connection may have been lost since it was last used, so then there is one more try."""
        if self._connection and not self.file:
            with suppress(Unreachable), self._transaction(writing):
                return work()
        with self._transaction(writing):
            return work()

    @contextmanager
    def _transaction(self, writing: bool) -> Iterator[None]:
        try:
            self._connection = self._connection or self._connect()
            if self.file:
                self.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            else:
                self.execute("BEGIN" if writing else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            yield
            self.execute("COMMIT")
        except BaseException as error:
            self.close()  # Which rolls back.
            if isinstance(error, self._errors):
                reason = " ".join(self._location.redacted(str(error)).split())[:200]
                raise Unreachable(
                    f"Cannot use the ledger {self.name}: {reason}. Check that it is up, and is a ledger."
                ) from None
            raise

    def _connect(self) -> Any:
        if self.file:
            return _open_sqlite(self.file)
        import psycopg

        self._errors, wait = (psycopg.Error, OSError), 1000 * _WAIT_SECONDS
        url = f"postgresql://{self._location.place}"
        connection = psycopg.connect(
            url, autocommit=True, connect_timeout=_WAIT_SECONDS, tcp_user_timeout=wait
        )
        # A process that hangs must not hold the others up, and no commit may be reported before it is on
        # disk.
        connection.execute(
            f"SET lock_timeout = {wait}; SET idle_in_transaction_session_timeout = {20 * wait}"
        )
        connection.execute("SET synchronous_commit = on")
        return connection


def _open_sqlite(file: Path) -> sqlite3.Connection:
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o600)  # It holds personal data.
    connection = sqlite3.connect(file, _WAIT_SECONDS, isolation_level=None, check_same_thread=False)
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON"
    )
    return connection
