"""Reads JSON and YAML that a user wrote, and says where it is wrong."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import yaml

from burnish.core.errors import BurnishError
from burnish.formats.problem import read

Value = TypeVar("Value")

_KINDS = {bool: "true or false", dict: "a mapping", int: "a whole number", list: "a list", str: "a string"}


@dataclass(frozen=True)
class Record:
    """A mapping from a file. A field that is null counts as absent."""

    fields: dict[str, Any]
    where: str

    @classmethod
    def of(cls, value: object, where: str) -> "Record":
        if not isinstance(value, dict):
            raise BurnishError(f"{where} must be a mapping of names to values, not {value!r:.40}. Correct it.")
        return cls({str(name): item for name, item in value.items()}, where)

    def has(self, name: str) -> bool:
        return self.fields.get(name) is not None

    def get(self, name: str, kind: type[Value], default: Value | None = None) -> Value:
        """The field is required if there is no default."""
        value = self.fields[name] if self.has(name) else default
        if value is None:
            self.refuse(f"`{name}` is missing. Add it, as {_KINDS[kind]}")
        if not isinstance(value, kind):
            self.refuse(f"`{name}` is {value!r:.40}. Make it {_KINDS[kind]}")
        return value

    def strings(self, name: str, default: tuple[str, ...] = ()) -> tuple[str, ...]:
        return tuple(map(str, self.get(name, list, list(default))))

    def child(self, name: str, required: bool = True) -> "Record":
        return Record.of(self.get(name, dict, None if required else {}), f"{self.where}, `{name}`")

    def children(self) -> dict[str, "Record"]:
        return {name: self.child(name) for name in self.fields}

    def entries(self, name: str) -> list["Record"]:
        listed = enumerate(self.get(name, list, []), start=1)
        return [Record.of(entry, f"{self.where}, entry {number} of `{name}`") for number, entry in listed]

    def refuse(self, message: str) -> NoReturn:
        raise BurnishError(f"{self.where}: {message}.")


def from_json(path: Path) -> Record:
    return Record.of(_parse(_text(path), path, 1), str(path))


def from_json_lines(path: Path) -> list[Record]:
    lines = enumerate(_text(path).split("\n"), start=1)
    return [Record.of(_parse(line, path, number), f"{path}:{number}") for number, line in lines if line.strip()]


def from_yaml(path: Path) -> Record:
    try:
        return Record.of(yaml.safe_load(_text(path)), str(path))
    except yaml.YAMLError as error:
        line = f":{mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        cause = getattr(error, "problem", None) or getattr(error, "reason", "")
        raise BurnishError(f"{path}{line}: not valid YAML: {cause}. Correct it.") from None


def _text(path: Path) -> str:
    try:
        return read(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BurnishError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _parse(text: str, path: Path, first_line: int) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise BurnishError(f"{path}:{line}: not valid JSON: {error.msg}. Correct that line.") from None
