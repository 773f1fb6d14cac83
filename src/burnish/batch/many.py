"""Optimizes many problem files, each in a process of its own, and appends a line of JSON for each."""

import fcntl
import json
import os
import re
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.batch.single import optimize_file
from burnish.core.device import resolve_device
from burnish.core.errors import BurnishError
from burnish.core.progress import Progress
from burnish.judge.workers import Worker, WorkerError, Zygote

Row = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    device: str
    budget: float
    allow_tf32: bool
    timeout: float
    jobs: int


def bench(paths: Sequence[Path], out: Path, shard: str, settings: Settings) -> list[Row]:
    """The rows of this shard's problems. Those that `out` has already are not run again."""
    resolve_device(settings.device)
    problems = _shard(_find(paths), shard)
    rows = _resume(out, settings)
    waiting = {name: path for name, path in problems.items() if name not in rows}
    progress = Progress(shown=True)
    progress(f"{len(problems)} problems, of which {len(problems) - len(waiting)} are in {out} already")
    zygote = Zygote(_preload) if waiting else None
    workers = {name: Worker(zygote) for name in waiting if zygote}
    threads = ThreadPoolExecutor(settings.jobs)
    try:
        running = [threads.submit(_row, workers[name], name, path, settings) for name, path in waiting.items()]
        for done, future in enumerate(as_completed(running), start=1):
            row = future.result()
            rows[row["problem"]] = row
            _append(out, row)
            news = row["error"] if row["status"] == "failed" else f"{row['speedup']:.2f}x {row['baseline']['name']}"
            progress(f"{done}/{len(waiting)} {row['problem']}: {news}")
    except KeyboardInterrupt:
        progress("interrupted; the same command resumes")
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers.values():
            worker.close()
    return [rows[name] for name in problems if name in rows]


def totals(rows: Sequence[Row]) -> Row:
    """A failure counts as 1.0x, as a kept baseline does."""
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


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite is null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)


def _preload() -> None:
    """Unpickling this function imports its module, and with it PyTorch."""


def _optimize(path: Path, settings: Settings) -> Row:
    if settings.jobs > 1:
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the jobs fill the cores already
    try:
        return optimize_file(path, settings.device, settings.budget, settings.allow_tf32, progress=False).to_dict()
    except BurnishError as error:
        return _failure(str(error))


def _failure(error: str) -> Row:
    return {"status": "failed", "speedup": 1.0, "error": error}


def _row(worker: Worker, name: str, path: Path, settings: Settings) -> Row:
    try:
        result = worker.call(_optimize, path, settings, timeout=settings.timeout)
    except WorkerError as error:
        result = _failure(str(error))
    finally:
        worker.close()
    return {"problem": name, "allow_tf32": settings.allow_tf32, "budget": settings.budget} | result


def _find(paths: Sequence[Path]) -> dict[str, Path]:
    """By name: the file with its folder, as in `level2/9_Matmul.py`, which is the same wherever the command runs."""
    files: set[Path] = set()
    for path in paths:
        if not path.exists():
            raise BurnishError(f"{path} does not exist. Name problem files, or folders of them.")
        found = (
            [file for file in path.rglob("*.py") if not file.name.startswith(("_", "."))] if path.is_dir() else [path]
        )
        if not found:
            raise BurnishError(f"{path} holds no .py file. Name problem files, or folders of them.")
        files.update(file.absolute() for file in found)
    problems: dict[str, Path] = {}
    for file in sorted(files):
        name = f"{file.resolve().parent.name}/{file.name}"
        if not problems.setdefault(name, file).samefile(file):
            raise BurnishError(
                f"{problems[name]} and {file} would both be named {name}. Bench them into separate files."
            )
    return dict(sorted(problems.items(), key=lambda item: re.sub(r"\d+", lambda digits: digits[0].zfill(12), item[0])))


def _shard(problems: dict[str, Path], shard: str) -> dict[str, Path]:
    found = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise BurnishError(f"--shard takes I/N with I from 1 to N, such as 1/4, not {shard!r}.")
    return dict(list(problems.items())[int(found[1]) - 1 :: int(found[2])])


def _resume(out: Path, settings: Settings) -> dict[str, Row]:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.touch()
        lines = out.read_text("utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise BurnishError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    rows = {}
    for number, line in enumerate(lines, start=1):
        try:
            row = json.loads(line)
            rows[row["problem"]], allow_tf32 = row, row["allow_tf32"]
        except (ValueError, KeyError, TypeError):
            if not line.strip() or line.startswith('{"problem": '[: len(line)]):
                continue  # cut off by a kill, so its problem runs again
            raise BurnishError(f"{out}:{number} is not a row of `burnish bench`. Choose another --out.") from None
        if allow_tf32 != settings.allow_tf32:
            raise BurnishError(
                f"{out} was measured {'with' if allow_tf32 else 'without'} --allow-tf32. Choose another --out."
            )
    return rows


def _append(out: Path, row: Row) -> None:
    with out.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # shards may share the file
        file.seek(max(file.tell() - 1, 0))
        cut_off = file.read() not in (b"", b"\n")
        file.write(b"\n" * cut_off + to_json(row).encode() + b"\n")
