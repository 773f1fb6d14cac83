"""Regions of models that were listed for a search, and the winners that were kept for them."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from burnish.core.nouns import Candidate
from burnish.store.database import Database

_TABLES = """
CREATE TABLE IF NOT EXISTS regions (machine TEXT NOT NULL, key TEXT NOT NULL, json TEXT NOT NULL,
    PRIMARY KEY (machine, key)
);
CREATE TABLE IF NOT EXISTS kept (machine TEXT NOT NULL, key TEXT NOT NULL, json TEXT NOT NULL,
    PRIMARY KEY (machine, key)
);
"""


class Shelf(Database):
    """Those of one `machine`, by the key of the region's problem."""

    def __init__(self, machine: str) -> None:
        super().__init__(_TABLES)
        self._machine = machine

    def region(self, key: str) -> dict[str, Any] | None:
        rows = self.rows("SELECT json FROM regions WHERE machine = ? AND key = ?", self._machine, key)
        return dict(json.loads(rows[0][0])) if rows else None

    def save_region(self, key: str, fields: Mapping[str, Any]) -> None:
        self.rows("INSERT OR REPLACE INTO regions VALUES (?, ?, ?)", self._machine, key, json.dumps(fields))

    def kept(self) -> dict[str, Candidate]:
        rows = self.rows("SELECT key, json FROM kept WHERE machine = ?", self._machine)
        return {key: Candidate(**json.loads(text)) for key, text in rows}

    def keep(self, key: str, winner: Candidate) -> None:
        self.rows("INSERT OR REPLACE INTO kept VALUES (?, ?, ?)", self._machine, key, json.dumps(asdict(winner)))

    def forget(self, key: str) -> None:
        self.rows("DELETE FROM kept WHERE machine = ? AND key = ?", self._machine, key)
