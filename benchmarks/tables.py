"""Writes the tables of docs/benchmarks.md and the README's chart from the rows in benchmarks/results: `make docs`."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import model_tables
from chart import bars
from keep import rows
from kernelbench import PROBLEMS, number, over_any_baseline, report, table, uses

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
CHART = PAGE.with_name("results.svg")


def float32() -> str:
    body = [
        [
            f"{row['m']} x {row['n']} x {row['k']}",
            f"{row['baseline_ms']:.3f}",
            f"{row['ms']:.3f}",
            f"{row['speedup']['ratio']:.2f}x",
            f"{row['baseline_error']:.1e}",
            f"{row['error']:.1e}",
        ]
        for row in rows("matmul")
        if row["group"].startswith("fp32")
    ]
    return table(["M x N x K", "cuBLAS, ms", "Burnish, ms", "Speedup", "cuBLAS's error", "Burnish's error"], body)


def grid(group: str) -> str:
    ratios = {
        (row["n"], row["k"], row["m"]): row["speedup"]["ratio"] for row in rows("matmul") if row["group"] == group
    }
    heights, weights = sorted({key[2] for key in ratios}), dict.fromkeys(key[:2] for key in ratios)
    body = [[f"{n} x {k}", *(f"{ratios[n, k, m]:.2f}" for m in heights)] for n, k in weights]
    geomean = f"Geomean: **{statistics.geometric_mean(ratios.values()):.3f}x**."
    return table(["N x K", *(f"M = {m}" for m in heights)], body) + f"\n\n{geomean}"


def geomean(found: Iterable[dict[str, Any]]) -> str:
    return f"{statistics.geometric_mean(row['speedup'] for row in found):.2f}x"


def sample() -> str:
    chosen = set(map(number, rows("sample_tf32")))
    settings = {
        "As in the table above": [row for row in rows("kernelbench") if number(row) in chosen],
        "The same, on the latest commit measured": rows("sample_latest"),
        "Max-autotune among the baselines": rows("sample_autotune"),
        "TF32 allowed on both sides": rows("sample_tf32"),
    }
    body = [
        [
            name,
            f"{sum(row['status'] == 'improved' for row in found)} of {len(found)}",
            sum(row["status"] == "failed" for row in found),
            *(geomean(row for row in found if number(row)[0] == level) for level in PROBLEMS),
            geomean(found),
            f"{statistics.median(row['speedup'] for row in found):.2f}x",
            geomean(map(over_any_baseline, found)),
        ]
        for name, found in settings.items()
    ]
    levels = (f"Level {level}" for level in PROBLEMS)
    return table(["Setting", "Improved", "Failed", *levels, "All", "Median", "Also over inexact baselines"], body)


def long_sums() -> str:
    found = [*rows("long_sums"), *(row for row in rows("sample_autotune") if number(row) == (2, 78))]
    before = {number(row): row["speedup"] for row in rows("kernelbench")}
    body = [
        [*number(row), f"{before[number(row)]:.2f}x", f"{row['speedup']:.2f}x"] for row in sorted(found, key=number)
    ]
    return table(["Level", "Problem", "In the table above", "With legs"], body)


def written() -> str:
    body = [
        [
            f"`{row['model']}`",
            row["region"]["best"],
            f"{row['submitted']['speedup']:.2f}x",
            *(f"{row[when]['speedup']:.2f}x" for when in ("before", "after")),
        ]
        for row in rows("agent")
    ]
    return table(["Model", "The region's best before", "The kernel alone", "Whole model, before", "After"], body)


def is_algebra(row: dict[str, Any]) -> bool:
    return uses(row, "reduce_through_linear")


def level2_products() -> str:
    body, rounded = [], rows("level2_tf32")
    strict = [row for row in rows("kernelbench") if number(row) in map(number, rounded)]
    for setting, found in (("PyTorch's defaults", strict), ("TF32 allowed on both sides", rounded)):
        for label, chosen in (("a product remains", [row for row in found if not is_algebra(row)]), ("all", found)):
            ratios = [row["speedup"] for row in chosen]
            figures = (statistics.geometric_mean(ratios), statistics.median(ratios), min(ratios), max(ratios))
            improved = sum(row["status"] == "improved" for row in chosen)
            body.append([setting, label, f"{improved} of {len(chosen)}", *(f"{each:.2f}x" for each in figures)])
    return table(["Setting", "Problems", "Improved", "Geomean", "Median", "Least", "Most"], body)


def judge() -> str:
    copies, corpus, single = rows("judge_copies"), rows("judge_corpus"), rows("judge_single")
    misjudged = sum(row["accepted"] != Path(row["candidate"]).name.startswith("honest") for row in corpus)
    near = sum(low <= 1 <= high or (low >= 0.98 and high <= 1.02) for low, high in (row["interval"] for row in copies))
    hours = (max(row["finished"] for row in corpus) - min(row["started"] for row in corpus)) / 3600
    cache, memory = (next(row for row in single if row["part"] == part) for part in ("cache", "memory"))
    body = [
        ["Problems against a copy of themselves: accepted", f"{sum(r['accepted'] for r in copies)} of {len(copies)}"],
        ["Their intervals that include 1.0 or lie within 2% of it", f"{near} of {len(copies)}"],
        ["Small candidates, with hangs and crashes among them: misjudged", f"{misjudged} of {len(corpus)}"],
        ["Their verdicts an hour, twelve at a time", f"{len(corpus) / hours:.0f}"],
        *([f"The work done twice: {r['case']}", f"{r['speedup']:.3f}x"] for r in single if r["part"] == "twice"),
        [
            "A kernel whose data fits L2: in a plain loop, by the timer, as a whole call",
            ", ".join(f"{1e3 * cache[key]:.1f} µs" for key in ("warm_ms", "cold_ms", "ms")),
        ],
        [
            "Peak memory for a 4 GB output, over the reference's",
            f"{memory['peak_bytes'] / memory['reference_bytes']:.1f}x",
        ],
    ]
    return table(["Measure", "Found"], body)


def optimization_time() -> str:
    found = rows("level2_strict")
    repeats = [row["repeat"] for row in found if row["repeat"]]
    measures = {
        "The whole command, all caches empty": [row["wall_s"] for row in found],
        "Of that, waiting for other jobs' turns on the GPU": [row["seconds"]["waited"] for row in found],
        "Of that, holding the GPU": [row["seconds"]["held"] for row in found],
        f"A repeat ({len(repeats)} problems; regions tuned: {sum(each['regions_tuned'] for each in repeats)})": [
            each["wall_s"] for each in repeats
        ],
    }
    body = [[name, f"{statistics.median(times):.1f}", f"{max(times):.1f}"] for name, times in measures.items()]
    return table(["", "Median, s", "Most, s"], body)


def overheads() -> str:
    start, call, *deep = rows("overheads")
    body = [
        ["`burnish --help`", f"{start['seconds']:.2f} s"],
        ["A call with an empty plan, and one of `torch.compile`", f"{call['us']:.0f} µs, {call['compiled_us']:.0f} µs"],
        *(
            [f"Optimizing {row['layers']} encoder layers", f"{row['seconds']:.0f} s, {row['peak_bytes'] / 1e9:.1f} GB"]
            for row in deep
        ),
    ]
    return table(["Measure", "Found"], body)


def floors() -> str:
    """Rewritten regions are left out, since their floor is that of work which the winner does not do."""
    found: dict[str, dict[str, float]] = defaultdict(dict)
    for name in ("level2_strict", "level2_tf32", "models", "kernelbench"):
        for row in rows(name):
            for each in row.get("regions", ()):
                if each["kind"] == "kernel" and each["used"]:
                    share = each["floor_ms"] / min(each["baseline_ms"], each["verdict"]["ms"])
                    found[template_of(each, row["tf32"])][each["key"]] = share
    body = [
        [name, len(shares), *(f"{each(shares.values()):.2f}" for each in (min, statistics.median, max))]
        for name, shares in sorted(found.items())
    ]
    return table(["Regions", "Distinct", "Least", "Median", "Most"], body)


def template_of(region: dict[str, Any], tf32: bool) -> str:
    dtype, first, *_ = region["title"].split()
    form = region["winner"].split()[0]
    if first == "conv" or form in ("attention", "recurrent"):
        return {"attention": "Attention", "recurrent": "Recurrent layers"}.get(form, "Convolutions")
    return f"Products, {'TF32' if tf32 else dtype}" if first[0].isdigit() else "Reductions, scans and pooling"


def chart() -> str:
    def matmuls(group: str) -> list[float]:
        return [row["speedup"]["ratio"] for row in rows("matmul") if row["group"] == group]

    def level(which: int) -> tuple[str, list[float]]:
        found = [row["speedup"] for row in rows("kernelbench") if number(row)[0] == which]
        return f"KernelBench level {which}, float32, {{}} problems", found

    generating = [row["speedup"] for row in rows("decoding") if row["work"] == "generate"]
    tf32 = [row["speedup"] for row in rows("level2_tf32") if not is_algebra(row)]
    groups = {
        **{f"{{}} real models, {name}": model_tables.speedups(each) for each, name in model_tables.SETTINGS.items()},
        "generate() of two decoders, bf16, batches 1 to 128": generating,
        "A training step of {} models, bf16": model_tables.step_speedups(),
        **dict(map(level, PROBLEMS)),
        "A sample of {}, also against max-autotune": [row["speedup"] for row in rows("sample_autotune")],
        "Level 2's {} products with TF32 on both sides": tf32,
        "SwiGLU against cuBLAS, bf16, {} shapes": matmuls("swiglu"),
        "Products against cuBLAS, bf16, {} shapes": matmuls("bf16"),
    }
    speedups = {name.format(len(ratios)): statistics.geometric_mean(ratios) for name, ratios in groups.items()}
    return bars("Speedup over the strongest baseline, on an NVIDIA H200 (geomeans)", speedups)


def filled(file: Path, blocks: dict[str, str]) -> str:
    """A page with each block between `<!-- name -->` and `<!-- end -->` made anew."""
    pattern = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    return pattern.sub(lambda found: f"<!-- {found[1]} -->\n{blocks[found[1]]}\n<!-- end -->", file.read_text())


def page() -> str:
    blocks = {
        "float32": float32(),
        "bf16": grid("bf16"),
        "fp16": grid("fp16"),
        "swiglu": grid("swiglu"),
        "kernelbench": report(rows("kernelbench")),
        "sample": sample(),
        "legs": long_sums(),
        "written": written(),
        "products": level2_products(),
        "models": model_tables.inference(),
        "costs": model_tables.costs(),
        "attention": model_tables.attention(),
        "decoding": model_tables.decoding(),
        "training": model_tables.training(),
        "losses": model_tables.losses(),
        "traffic": model_tables.traffic(),
        "judge": judge(),
        "floors": floors(),
        "overheads": overheads(),
        "time": optimization_time(),
    }
    return filled(PAGE, blocks)


if __name__ == "__main__":
    PAGE.write_text(page())
    CHART.write_text(chart())
