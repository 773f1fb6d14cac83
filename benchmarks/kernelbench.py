"""KernelBench's figures from rows of `burnish bench`: `python benchmarks/kernelbench.py ROWS.jsonl...` prints a table.

A kept baseline, a crash and a time-out each count as 1.0x.
"""

import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from burnish.batch import results
from burnish.batch.results import Row

# By level and number. Their outputs do not depend on their inputs, at least with the benchmark's inputs and weights.
DEGENERATE = {(2, 9), (2, 23), (2, 36), (2, 80), (2, 83), (3, 28)}
PROBLEMS = {1: 100, 2: 100, 3: 50}
REMOVES_WORK = ("reduce_through_linear", "slice_early", "reorder_chain")


def table(header: Sequence[object], body: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in [header, ["---"] * len(header), *body])


def number(row: Row) -> tuple[int, int]:
    folder, file = Path(row["problem"]).parts[-2:]
    return int(folder.removeprefix("level")), int(file.partition("_")[0])


def uses(row: Row, *forms: str) -> bool:
    return any(region["winner"].startswith(forms) for region in row.get("regions", ()) if region["used"])


def at_least(rows: Sequence[Row]) -> float:
    """The geomean of a whole level, if the problems without a row gain nothing."""
    missing = PROBLEMS[number(rows[0])[0]] - len(rows)
    return statistics.geometric_mean([row["speedup"] for row in rows] + [1.0] * missing)


SUBSETS: dict[str, Callable[[Row], bool]] = {
    "all": lambda row: True,
    "held out: the number divides by 3": lambda row: number(row)[1] % 3 == 0,
    "neither degenerate nor reduced by algebra": lambda row: (
        not (number(row) in DEGENERATE or uses(row, *REMOVES_WORK))
    ),
    "without a recurrent layer": lambda row: not uses(row, "recurrent"),
}


def over_any_baseline(row: Row) -> Row:
    """As if a baseline counted that was rejected for being less exact than eager."""
    times = [side.get("rejected_ms") for side in row.get("sides", ()) if not side["name"].startswith("burnish")]
    return row | {"speedup": min([row["speedup"], *(ms / row["ms"] for ms in times if ms)])}


def memory(rows: Sequence[Row]) -> str:
    peaks = [(row.get("peak_bytes"), row.get("baseline", {}).get("peak_bytes")) for row in rows]
    if not (peaks := list(filter(all, peaks))):
        return "not recorded"
    share = statistics.median(ours / theirs for ours, theirs in peaks)
    return f"{share:.2f}x; at most {max(ours - theirs for ours, theirs in peaks) / 1e9:.1f} GB more"


def figures(rows: Sequence[Row]) -> list[str]:
    ratios = [row["speedup"] for row in rows]
    improved = sum(row["status"] == "improved" for row in rows)
    return [
        f"{improved} of {len(rows)}",
        *(f"{summarize(ratios):.2f}x" for summarize in (statistics.geometric_mean, statistics.median, min)),
        memory(rows),
    ]


def report(rows: Sequence[Row]) -> str:
    results.check_comparable(rows, rows[0].get("kind"))
    subsets = {name: list(filter(belongs, rows)) for name, belongs in SUBSETS.items()}
    subsets["all, also over baselines that were too inexact"] = list(map(over_any_baseline, rows))
    body: list[list[object]] = []
    for level in sorted({number(row)[0] for row in rows}):
        chosen = {name: [row for row in subset if number(row)[0] == level] for name, subset in subsets.items()}
        distinct = (name for name, some in chosen.items() if some and (name == "all" or some != chosen["all"]))
        body += [[level, name, *figures(chosen[name])] for name in distinct]
        if missing := PROBLEMS[level] - len(chosen["all"]):
            bound = f"{at_least(chosen['all']):.2f}x"
            body.append([level, f"all, and {missing} that were not run as 1.00x", "", bound, "", "", ""])
    header = ["Level", "Problems", "Improved", "Geomean", "Median", "Least", "Median peak memory over the baseline's"]
    failures = [f"- {row['problem']}: {row['error']}" for row in rows if row["status"] == "failed"]
    return "\n".join([table(header, body), "", f"Failed: {len(failures)}.", *failures])


if __name__ == "__main__":
    latest = {results.key(row): row for path in sys.argv[1:] for row in results.read(Path(path))}
    print(report(list(latest.values())) if latest else __doc__)
