"""What searches have learnt: lessons, which advise, and restrictions, which are enforced."""

import json
import sqlite3
from collections.abc import Mapping, Set
from dataclasses import asdict, dataclass
from typing import Any, Literal

from burnish.core.source import digest
from burnish.store.database import Database

_TABLES = """
CREATE TABLE IF NOT EXISTS lessons (
    key TEXT PRIMARY KEY, tags TEXT NOT NULL, json TEXT NOT NULL,
    seen INTEGER NOT NULL DEFAULT 1,
    shown INTEGER NOT NULL DEFAULT 0, shown_gain REAL NOT NULL DEFAULT 0,
    withheld INTEGER NOT NULL DEFAULT 0, withheld_gain REAL NOT NULL DEFAULT 0
);
CREATE INDEX IF NOT EXISTS lessons_by_tags ON lessons (tags, seen);
CREATE TABLE IF NOT EXISTS restrictions (scope TEXT NOT NULL, key TEXT NOT NULL, json TEXT NOT NULL,
    PRIMARY KEY (scope, key)
);
"""
_LESSONS = "SELECT json, seen, min(shown, withheld), shown_gain / shown - withheld_gain / withheld FROM lessons"
_LEAST_LIKENESS = 0.25
_MOST_TAG_SETS, _MOST_OF_A_SET = 8, 64


@dataclass(frozen=True)
class Lesson:
    text: str
    tags: str
    """Of the problem that taught it: sorted words with spaces between."""
    language: str
    card: str
    speedup: float | None
    """What the change that it describes gained. None for a failure."""
    run: str
    trial: int

    @property
    def key(self) -> str:
        return digest(self.text, self.tags, self.language)


@dataclass(frozen=True)
class Recalled:
    lesson: Lesson
    likeness: float
    """The share of their tags that its problem and the present one have in common."""
    seen: int
    samples: int
    """The trials that it was shown to, or those that it was withheld from, whichever are fewer."""
    lift: float | None
    """The mean gain in reward of the first kind, less that of the second."""


@dataclass(frozen=True)
class Restriction:
    kind: Literal["name", "settings"]
    banned: Any
    """A dotted name, or the least values of some settings."""
    evidence: str
    """What the judge found."""
    run: str
    trial: int


class Memory(Database):
    def __init__(self) -> None:
        super().__init__(_TABLES)

    def recall(self, tags: Set[str]) -> list[Recalled]:
        """The lessons of the problems that are most like one with these tags, in whatever language."""
        known = {text: set(text.split()) for (text,) in self.rows("SELECT DISTINCT tags FROM lessons")}
        likeness = {text: len(tags & theirs) / max(len(tags | theirs), 1) for text, theirs in known.items()}
        near = sorted((text for text in known if likeness[text] >= _LEAST_LIKENESS), key=lambda text: -likeness[text])
        query = f"{_LESSONS} WHERE tags = ? ORDER BY seen DESC, rowid DESC LIMIT ?"
        return [
            Recalled(Lesson(**json.loads(fields)), likeness[text], *figures)
            for text in near[:_MOST_TAG_SETS]
            for fields, *figures in self.rows(query, text, _MOST_OF_A_SET)
        ]

    def lessons(self) -> list[Recalled]:
        return [Recalled(Lesson(**json.loads(fields)), 1, *figures) for fields, *figures in self.rows(_LESSONS)]

    def restrictions(self, *scopes: str) -> list[Restriction]:
        """Those of these scopes, or all."""
        where = f"WHERE scope IN ({', '.join('?' * len(scopes))})" if scopes else ""
        query = f"SELECT json FROM restrictions {where} ORDER BY rowid"
        return [Restriction(**json.loads(text)) for (text,) in self.rows(query, *scopes)]


def write_lesson(connection: sqlite3.Connection, lesson: Lesson) -> None:
    connection.execute(
        "INSERT INTO lessons (key, tags, json) VALUES (?, ?, ?) ON CONFLICT (key) DO UPDATE SET seen = seen + 1",
        (lesson.key, lesson.tags, json.dumps(asdict(lesson))),
    )


def write_uses(connection: sqlite3.Connection, shown: Mapping[str, bool], gain: float) -> None:
    """Credit a trial's gain to the lessons that were retrieved for it."""
    for key, was_shown in shown.items():
        arm = "shown" if was_shown else "withheld"
        statement = f"UPDATE lessons SET {arm} = {arm} + 1, {arm}_gain = {arm}_gain + ? WHERE key = ?"
        connection.execute(statement, (gain, key))


def write_restriction(connection: sqlite3.Connection, scope: str, restriction: Restriction) -> None:
    values = (scope, digest(restriction.kind, restriction.banned), json.dumps(asdict(restriction)))
    connection.execute("INSERT OR IGNORE INTO restrictions VALUES (?, ?, ?)", values)
