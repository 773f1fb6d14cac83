"""Takes the model-written kernels in `written/` through the agent's commands: `python benchmarks/agent.py OUT.jsonl`.

Each model is optimized, the kernel for one of its regions is submitted and kept, and the model is optimized again. Kept
kernels would enter other benchmarks, so give this one a `BURNISH_HOME` of its own.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).with_name("written")
REGIONS = {"keypoints": "max_pool2d", "latent_attention": "attention", "long_filter": "conv"}  # a word of the title


def burnish(*words: object) -> Any:
    """A rejection's exit status is 1, and it has an answer too."""
    done = subprocess.run([sys.executable, "-m", "burnish", *map(str, words), "--json"], stdout=subprocess.PIPE)
    if done.returncode > 1:
        sys.exit(f"`burnish {' '.join(map(str, words))}` failed. {done.stdout.decode()}")
    return json.loads(done.stdout)


def optimized(model: Path) -> dict[str, Any]:
    report = burnish("optimize", model)
    used = [region["winner"] for region in report["regions"] if region["used"]]
    return {name: report[name] for name in ("card", "speedup", "ms", "baseline")} | {"winners": used}


def measure(name: str) -> dict[str, Any]:
    model = FOLDER / f"{name}.py"
    region = next(each for each in burnish("agent", "regions", model) if REGIONS[name] in each["title"])
    burnish("agent", "keep", region["name"], "--forget")
    before = optimized(model)
    submitted = burnish("agent", "submit", region["name"], FOLDER / f"{name}_kernel.py")
    kept = burnish("agent", "keep", region["name"])
    return {
        "model": name,
        "region": region,
        "submitted": {key: submitted[key] for key in ("accepted", "reason", "speedup", "feedback")},
        "kept": {key: kept[key] for key in ("kept", "reason")},
        "before": before,
        "after": optimized(model),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=REGIONS, default=list(REGIONS))
    given = parser.parse_args()
    for name in given.only:
        row = measure(name)
        with given.out.open("a") as out:
            print(json.dumps(row), file=out)
