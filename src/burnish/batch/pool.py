"""Makes rows in worker processes, a few at a time, and appends each to the results as it comes."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from queue import LifoQueue

from burnish.batch import results
from burnish.batch.results import Key, Row
from burnish.core.progress import Progress
from burnish.judge.workers import Worker, Zygote

Job = Callable[[Worker], Row]


def run(
    waiting: Sequence[Job],
    out: Path,
    *,
    jobs: int,
    preload: Callable[[], None],
    reuse_workers: bool,
    news: Callable[[Row], str],
    progress: Progress,
) -> dict[Key, Row]:
    """Ctrl-C returns the rows so far. Unless workers are reused, each row has a process of its own."""
    if not waiting:
        return {}
    zygote = Zygote(preload)
    workers = [Worker(zygote) for _ in range(jobs if reuse_workers else len(waiting))]
    idle: LifoQueue[Worker] = LifoQueue()
    for worker in workers:
        idle.put(worker)

    def work(job: Job) -> Row:
        worker = idle.get()
        try:
            return job(worker)
        finally:
            if reuse_workers:
                idle.put(worker)
            else:
                worker.close()

    rows = {}
    threads = ThreadPoolExecutor(jobs)
    try:
        for done, future in enumerate(as_completed([threads.submit(work, job) for job in waiting]), start=1):
            row = future.result()
            results.append(out, row)
            rows[results.key(row)] = row
            progress(f"{done}/{len(waiting)} {' '.join(filter(None, results.key(row)))}: {news(row)}")
    except KeyboardInterrupt:
        progress("interrupted; the same command resumes")
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.close()
    return rows


def share_cores(jobs: int) -> None:
    """For a worker to call before it compiles."""
    if jobs > 1:
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the jobs fill the cores already
