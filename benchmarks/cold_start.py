"""`burnish optimize` on each file, with every cache empty: `python benchmarks/cold_start.py OUT.jsonl FILE...`.

A row is the command's JSON with `wall_s`, the time from starting Python to its end. For the first few files `repeat`
has the same for a second run on the caches of the first.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

CACHES = ("BURNISH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def optimize(file: Path, caches: str) -> dict[str, Any]:
    environment = os.environ | {name: f"{caches}/{name}" for name in CACHES}
    command = [sys.executable, "-m", "burnish", "optimize", str(file), "--json", "--timeout", "900"]
    started = time.monotonic()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    failure = {"status": "failed", "speedup": 1.0, "error": done.stderr[-500:]}
    return (failure if done.returncode else json.loads(done.stdout)) | {"wall_s": round(time.monotonic() - started, 1)}


def row(file: Path, repeat: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        first = {"problem": f"{file.parent.name}/{file.name}"} | optimize(file, caches)
        again = optimize(file, caches) if repeat else {}
    return first | {"repeat": {name: again[name] for name in ("wall_s", "regions_tuned", "speedup") if name in again}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--jobs", type=int, default=1, help="files in progress at once")
    parser.add_argument("--repeats", type=int, default=3, help="files that are optimized a second time")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as threads, options.out.open("a") as out:
        running = [threads.submit(row, file, index < options.repeats) for index, file in enumerate(options.files)]
        for future in as_completed(running):
            print(json.dumps(future.result()), file=out, flush=True)
