"""Optimizes many problems, each in a process of its own, and appends a line of JSON for each."""

import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from burnish.batch import catalog, pool, results
from burnish.batch.cluster import Order
from burnish.batch.results import Row
from burnish.batch.single import Settings, optimize_file
from burnish.codegen import triton_api
from burnish.core import inductor_api
from burnish.core.device import resolve_device
from burnish.core.errors import BurnishError
from burnish.core.progress import Progress
from burnish.judge.workers import WorkerError
from burnish.search.executor import fork_shared_zygote


def bench(
    paths: Sequence[Path], out: Path, shard: str, settings: Settings, timeout: float, jobs: int, ray: str | None = None
) -> list[Row]:
    """A row for each timed case of this shard's problems. Those that `out` has already are not run again."""
    baseline = "all" if settings.baseline == "all" else "compile"
    conditions = results.conditions("optimize", settings.device, settings.allow_tf32, baseline)
    problems = {
        (entry.name, case): entry.path
        for entry in catalog.shard(catalog.find(paths), shard)
        for case in [task.case for task in entry.tasks if task.timed] or [""]
    }
    rows = results.resume(out, conditions)

    crowded: list[tuple[str, str]] = []

    def row(name: str, case: str, jobs: int, worker: pool.AnyWorker) -> Row | None:
        try:
            result = worker.call(_optimize, problems[name, case], case, settings, jobs, timeout=timeout)
        except WorkerError as error:
            result = _failure(str(error))
        if jobs > 1 and "OutOfMemoryError" in str(result):  # of a baseline too, whose absence would flatter the result
            crowded.append((name, case))
            return None
        return {"problem": name, "case": case, "budget": settings.budget} | result | conditions

    waiting = [partial(row, *key, jobs) for key in problems if key not in rows]
    progress = Progress(shown=True)
    progress(f"{len(problems)} problems, of which {len(problems) - len(waiting)} are in {out} already")
    order = None if ray is None else Order(ray, settings.device, list(problems.values()))
    preload = partial(_preload, resolve_device(settings.device).type == "cuda")
    run = partial(pool.run, out=out, preload=preload, reuse_workers=False, news=_news, progress=progress, order=order)
    rows |= run(waiting, jobs=jobs)
    if crowded and all(key in rows or key in crowded for key in problems):
        progress(f"{len(crowded)} ran out of memory beside the others, and now run alone")
        rows |= run([partial(row, *key, 1) for key in crowded], jobs=1)
    return [rows[key] for key in problems if key in rows]


def totals(rows: Sequence[Row]) -> Row:
    """A failure counts as 1.0x, as a kept baseline does."""
    results.check_comparable(rows, "optimize")
    speedups = [row["speedup"] for row in rows] or [1.0]
    counts = {
        status: sum(row["status"] == status for row in rows) for status in ("improved", "kept-baseline", "failed")
    }
    return {
        "problems": len(rows),
        **counts,
        "geomean": statistics.geometric_mean(speedups),
        "median": statistics.median(speedups),
    }


def _preload(has_gpu: bool) -> None:
    """What takes seconds in every process. Unpickling this function has imported PyTorch."""
    inductor_api.import_compiler(has_gpu)
    triton_api.hash_installation()


def _optimize(path: Path, case: str, settings: Settings, jobs: int) -> Row:
    pool.share_cores(jobs)
    fork_shared_zygote()
    try:
        return optimize_file(path, settings, False, case or None).to_dict()
    except BurnishError as error:
        return _failure(str(error))


def _failure(error: str) -> Row:
    return {"status": "failed", "speedup": 1.0, "error": error}


def _news(row: Row) -> str:
    return str(row["error"]) if row["status"] == "failed" else f"{row['speedup']:.2f}x {row['baseline']['name']}"
