"""The queries that a server settled by a coin, on disk.

The record is an SQLite database in write-ahead mode. A row is written before its answer leaves, a killed process loses
none, and any number of threads and processes on one machine may share it.
"""

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from netmark.core.errors import NetmarkError, first_line
from netmark.core.files import PathLike
from netmark.core.key import Key

FORMAT = 1
FILE = "ties.sqlite"

_PATIENCE = 30  # seconds to wait for another writer
_TABLES = """
CREATE TABLE IF NOT EXISTS about (format INTEGER, key TEXT);
CREATE TABLE IF NOT EXISTS ties (
    client TEXT, cell INTEGER, low INTEGER, high INTEGER, input BLOB, UNIQUE (client, cell, low, high)
);
"""


class Tie(NamedTuple):
    """A coin belongs to all four of the first fields, so a second query with the same four is no new evidence."""

    client: str
    cell: int
    low: int
    high: int
    """The two classes."""
    input: bytes
    """As its modality stores it."""


class TieRecord:
    def __init__(self, folder: PathLike, key: Key, *, create: bool) -> None:
        self.file = Path(folder).expanduser() / FILE
        self._lock, self._connections = threading.Lock(), dict[int, sqlite3.Connection]()
        if not (create or self.file.is_file()):
            raise NetmarkError(f"{folder} holds no record of ties. Give the folder that the server had as --record.")
        ours = FORMAT, (key.stream / "record").seed[:8].hex()
        with self._explained():
            self.file.parent.mkdir(0o700, parents=True, exist_ok=True)
            with FileLock(self.file.with_suffix(".lock")):  # SQLite does not wait for others while it changes mode
                if create:
                    self.file.touch(0o600)
                    self._connection().executescript(f"PRAGMA journal_mode = WAL; {_TABLES}")
                    self._rows("INSERT INTO about SELECT ?, ? WHERE NOT EXISTS (SELECT * FROM about)", *ours)
                found = self._rows("SELECT format, key FROM about")
        if found != [ours]:
            raise NetmarkError(f"{self.file} was kept under another key, or by a newer netmark. Give this key's own.")

    def add(self, ties: Sequence[Tie]) -> None:
        with self._explained(), self._lock, self._connection() as connection:
            connection.executemany("INSERT OR IGNORE INTO ties VALUES (?, ?, ?, ?, ?)", ties)

    def counts(self) -> dict[str, int]:
        """By client."""
        return dict(self._rows("SELECT client, COUNT(*) FROM ties GROUP BY client ORDER BY client"))  # type: ignore[arg-type]

    def of(self, client: str, most: int) -> list[Tie]:
        """Spread evenly over time, so that a client cannot hide behind a flood of early queries."""
        rows = [row for (row,) in self._rows("SELECT rowid FROM ties WHERE client = ? ORDER BY rowid", client)]
        chosen = rows if len(rows) <= most else [rows[place * len(rows) // most] for place in range(most)]
        return [Tie._make(self._rows("SELECT * FROM ties WHERE rowid = ?", row)[0]) for row in chosen]

    def _rows(self, statement: str, *values: object) -> list[tuple[object, ...]]:
        with self._explained(), self._lock, self._connection() as connection:
            return connection.execute(statement, values).fetchall()

    def _connection(self) -> sqlite3.Connection:
        """A server may fork its workers after it has made this, and a connection must not cross a fork."""
        if (process := os.getpid()) not in self._connections:
            self._connections[process] = sqlite3.connect(self.file, _PATIENCE, check_same_thread=False)
            self._connections[process].execute("PRAGMA synchronous = NORMAL")
        return self._connections[process]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise NetmarkError(
                f"Cannot use the record {self.file}: {first_line(error)}. It needs room on a local disk."
            ) from None
