"""Adds measured rows to a file of results, without their bulk: `python benchmarks/keep.py ROWS.jsonl NAME COMMIT`."""

import json
import re
import sys
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"

_BULK = {
    "calls",
    "missed",
    "checked",
    "skipped",
    "kernels",
    "baselines",
    "cases",
    "diagnosis",
    "digest",
    "source",
    "curves",
}
_FOLDERS = re.compile(r'(?<=[ ("])/[\w./-]*/')  # in messages, where they say nothing to a reader


def rows(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (RESULTS / f"{name}.jsonl").read_text().splitlines()]


def trimmed(row: dict[str, Any]) -> dict[str, Any]:
    """Of a region's candidates, only the winner's verdict stays, or else the fastest's."""
    kept = {name: value for name, value in row.items() if name not in _BULK}
    if "candidates" in kept:
        timed = {name: verdict for name, verdict in kept.pop("candidates").items() if verdict["ms"]}
        kept["verdict"] = timed.get(row["winner"]) or min(timed.values(), key=lambda each: each["ms"], default=None)
    if "regions" in kept:
        kept["regions"] = list(map(trimmed, kept["regions"]))
    if "report" in kept:
        kept["report"] = {name: value for name, value in trimmed(kept["report"]).items() if name != "regions"}
    return kept


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    measured, name, commit = sys.argv[1:]
    with (RESULTS / f"{name}.jsonl").open("a") as out:
        for line in Path(measured).read_text().splitlines():
            print(_FOLDERS.sub("", json.dumps(trimmed(json.loads(line)) | {"commit": commit})), file=out)
