"""Where a table lies in a database: a URL, with the table or a query after its `#`."""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass
from pathlib import Path

from truelift.feedback import InputError, without_passwords

_URL = re.compile(
    r"(?P<engine>sqlite|duckdb|postgres(?:ql)?)(?:\+\w+)?://(?P<place>[^#]*)#?(?P<name>.*)", re.I | re.S
)
_QUERY = re.compile(r"\(?\s*(select|with)\s", re.I)
_LONGEST_POSTGRES_NAME = 63  # In bytes. It would cut a longer one short, and so write to another table.


class Replace(str):
    """A database table that may be replaced. Without this, writing to one that exists is refused.

    Args:
        url: The table's.

    Examples:
        >>> plan = tl.plan(model, shop.audience, coupon)
        >>> plan.save("sqlite:///crm.db#plan")
        >>> plan.save(tl.Replace("sqlite:///crm.db#plan"))
    """

    def __new__(cls, url: str) -> Replace:
        return super().__new__(cls, url)


@dataclass(frozen=True, repr=False)
class Location:
    """The `place` is a file, or a server with its user and options. The `name` is a table's, or a query."""

    engine: str
    place: str
    name: str
    replaces: bool

    @classmethod
    def of(cls, source: object) -> Location | None:
        """None for anything but a database's URL."""
        if not (isinstance(source, str) and (found := _URL.fullmatch(source.strip()))):
            return None
        engine = "postgresql" if found["engine"].lower().startswith("postgres") else found["engine"].lower()
        place, name = found["place"], found["name"].strip().removesuffix(";")
        login = place.partition("?")[0]
        cut_short = ":" in login and "@" not in place and re.match(r"\S*@", name)
        if engine == "postgresql" and (cut_short or re.search(r"[@/].*@", login)):
            raise InputError(
                "The database's URL has '@', '/' or '#' in its password. Write them as %40, %2F and %23, or "
                "leave the password out and set PGPASSWORD."
            )
        location = cls(engine, place, name, isinstance(source, Replace))
        if engine != "postgresql" and not re.match("/.", place):
            raise InputError(
                f"Write {location} as {engine}:///FILE#TABLE, with three slashes before the path."
            )
        if not name:
            raise InputError(f"Name a table after the '#' of {location}, as in {location}orders.")
        return location

    def __str__(self) -> str:
        name = " ".join(self.name.split())
        short = name if len(name) < 60 else f"{name[:57]}..."
        return without_passwords(f"{self.engine}://{self.place}#{short}")

    def redacted(self, text: str) -> str:
        """A driver's message, which may quote a password that it could not parse."""
        for password in re.findall(r"(?:^[^:/]*:(?=.*@)|password=)([^@&]+)", self.place):
            text = text.replace(f'"{password}"', "***")
        return text

    @property
    def file(self) -> Path | None:
        return None if self.engine == "postgresql" else Path(self.place[1:]).expanduser()

    @property
    def is_query(self) -> bool:
        return bool(_QUERY.match(self.name))

    @property
    def parts(self) -> list[str]:
        """Any schema, and then the table. A name that holds a dot goes in double quotes."""
        (parts,) = csv.reader([self.name], delimiter="\0" if self.engine == "sqlite" else ".")
        return parts

    @property
    def table(self) -> str:
        """As SQL."""
        return ".".join(map(self.identifier, self.parts))

    @property
    def query(self) -> str:
        return self.name if self.is_query else f"SELECT * FROM {self.table}"

    def identifier(self, name: str) -> str:
        """A name as SQL, whatever it holds."""
        from sqlglot import expressions

        if self.engine == "postgresql" and len(name.encode()) > _LONGEST_POSTGRES_NAME:
            raise InputError(f"PostgreSQL would cut {name!r} to {_LONGEST_POSTGRES_NAME} bytes. Shorten it.")
        return expressions.to_identifier(name, quoted=True).sql("postgres")
