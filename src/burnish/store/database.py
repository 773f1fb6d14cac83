"""One SQLite file of measurements, so that nothing is tuned twice on one machine."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import Any

from burnish.core.device import Ceilings
from burnish.core.errors import BurnishError
from burnish.core.home import home
from burnish.core.nouns import Candidate, Outcome, Verdict

VERSION = 1
"""Kept in SQLite's `user_version`. A change of the tables or of the JSON in them needs a new one, and a migration."""

_TABLES = """
CREATE TABLE IF NOT EXISTS ceilings (machine TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS outcomes (
    machine TEXT NOT NULL, problem TEXT NOT NULL, candidates TEXT NOT NULL, json TEXT NOT NULL,
    PRIMARY KEY (machine, problem, candidates)
);
"""


class Store:
    """The measurements of one `machine`: a name for the card, the software and the judge's protocol together."""

    def __init__(self, machine: str) -> None:
        self.path = home() / "store.sqlite"
        self._machine = machine
        with self._connect() as connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise BurnishError(
                    f"{self.path} has format {version}, and this Burnish reads up to {VERSION}. "
                    "Upgrade Burnish, or set BURNISH_HOME to another folder."
                )
            if version == 0:
                connection.executescript(f"{_TABLES} PRAGMA user_version = {VERSION};")

    def ceilings(self) -> Ceilings | None:
        fields = self._read("SELECT json FROM ceilings WHERE machine = ?")
        return None if fields is None else Ceilings(**fields)

    def save_ceilings(self, ceilings: Ceilings) -> None:
        self._write("INSERT OR REPLACE INTO ceilings VALUES (?, ?)", json.dumps(asdict(ceilings)))

    def outcome(self, problem: str, candidates: str) -> Outcome | None:
        """How the problem with this key ended when it was given the candidates with this joint key."""
        query = "SELECT json FROM outcomes WHERE machine = ? AND problem = ? AND candidates = ?"
        if (fields := self._read(query, problem, candidates)) is None:
            return None
        verdicts = {name: Verdict.from_json(verdict) for name, verdict in fields["verdicts"].items()}
        return Outcome(**fields | {"winner": fields["winner"] and Candidate(**fields["winner"]), "verdicts": verdicts})

    def save_outcome(self, problem: str, candidates: str, outcome: Outcome) -> None:
        self._write(
            "INSERT OR REPLACE INTO outcomes VALUES (?, ?, ?, ?)", problem, candidates, json.dumps(asdict(outcome))
        )

    def _read(self, query: str, *keys: str) -> Any:
        with self._connect() as connection:
            row = connection.execute(query, (self._machine, *keys)).fetchone()
        return row and json.loads(row[0])

    def _write(self, statement: str, *values: str) -> None:
        with self._connect() as connection:
            connection.execute(statement, (self._machine, *values))

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=60)) as connection, connection:
                yield connection
        except sqlite3.Error as error:
            raise BurnishError(
                f"Cannot use the store {self.path}: {error}. Move the file away, or set BURNISH_HOME to another folder."
            ) from None
