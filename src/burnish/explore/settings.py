"""The settings that a candidate declares, as lines like `BLOCK = 128  # tune: 64, 128, 256` at its top level."""

import ast
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from random import Random

from burnish.core.source import digest

Value = bool | int | float | str | None
Values = Mapping[str, Value]

_DECLARATION = re.compile(
    r"^(?P<head>(?P<name>[A-Za-z_]\w*)(?: *:[^=#\n]+)? *= *)(?P<value>[^#\n]+?)(?P<tail> *# *tune:(?P<choices>.*))$",
    re.MULTILINE,
)
_MOST_LISTED = 4096


class CandidateError(Exception):
    """A candidate is not worth the judge's time. The message tells its author why."""


@dataclass(frozen=True)
class Space:
    source: str
    values: Values
    choices: Mapping[str, tuple[Value, ...]]

    @classmethod
    def of(cls, source: str) -> "Space":
        values, choices = {}, {}
        for line in _DECLARATION.finditer(source):
            name = line["name"]
            try:
                value, listed = ast.literal_eval(line["value"]), ast.literal_eval(f"[{line['choices']}\n]")
                if name in values or not all(isinstance(each, Value) for each in (value, *listed)):
                    raise ValueError
            except (SyntaxError, TypeError, ValueError):
                raise CandidateError(
                    f"the setting `{name}` must be declared once, with numbers, strings or booleans, "
                    f"as in `{name} = 64  # tune: 32, 64, 128`"
                ) from None
            values[name], choices[name] = value, tuple(dict.fromkeys([*listed, value]))
        return cls(source, values, choices)

    @property
    def family(self) -> str:
        return digest(_DECLARATION.sub(r"\g<head>\g<tail>", self.source))

    def with_values(self, values: Values) -> str:
        def rewritten(line: re.Match[str]) -> str:
            value = values.get(line["name"], self.values[line["name"]])
            return line[0] if value == self.values[line["name"]] else f"{line['head']}{value!r}{line['tail']}"

        return _DECLARATION.sub(rewritten, self.source)

    def neighbours(self) -> Iterator[Values]:
        """Those that differ in one setting, by one place in its list."""
        for name, choices in self.choices.items():
            place = choices.index(self.values[name])
            for other in (*choices[max(place - 1, 0) : place], *choices[place + 1 : place + 2]):
                yield {**self.values, name: other}

    def shuffled(self, random: Random) -> Iterator[Values]:
        """All combinations, or of a large space a sample."""
        lists = list(self.choices.values())
        if math.prod(map(len, lists)) <= _MOST_LISTED:
            random.shuffle(points := list(itertools.product(*lists)))
        else:
            points = [tuple(map(random.choice, lists)) for _ in range(_MOST_LISTED)]
        return (dict(zip(self.choices, point, strict=True)) for point in points)

    def change_to(self, values: Values) -> str:
        changed = (name for name in self.values if values[name] != self.values[name])
        return ", ".join(f"{name} from {self.values[name]!r} to {values[name]!r}" for name in changed)
