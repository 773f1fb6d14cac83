"""Makes rows in worker processes, a few at a time, and appends each to the results as it comes."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from queue import LifoQueue

from burnish.batch import results
from burnish.batch.cluster import Cluster, Order, joined
from burnish.batch.results import Key, Row
from burnish.core import inductor_api
from burnish.core.progress import Progress
from burnish.judge.workers import Worker, Zygote

AnyWorker = Worker | Cluster
Job = Callable[[AnyWorker], Row | None]
"""One that gives no row will be run again by the caller."""
_Crew = tuple[int, Callable[[Job], Row | None]]
"""How many jobs may run at once, and what runs one."""


def run(
    waiting: Sequence[Job],
    out: Path,
    *,
    jobs: int,
    preload: Callable[[], None],
    reuse_workers: bool,
    news: Callable[[Row], str],
    progress: Progress,
    order: Order | None = None,
) -> dict[Key, Row]:
    """Ctrl-C returns the rows so far. Unless workers are reused, each row has a process of its own.

    With an `order` the workers are a cluster's, and `jobs` is for each of its devices.
    """
    if not waiting:
        return {}
    if order:
        crew = _remote(order, preload, jobs, reuse_workers, progress)
    else:
        crew = _local(len(waiting), preload, jobs, reuse_workers)
    rows = {}
    try:
        with crew as (width, work):
            threads = ThreadPoolExecutor(width)
            try:
                for done, future in enumerate(as_completed([threads.submit(work, job) for job in waiting]), start=1):
                    if (row := future.result()) is None:
                        continue
                    results.append(out, row)
                    rows[results.key(row)] = row
                    progress(f"{done}/{len(waiting)} {' '.join(filter(None, results.key(row)))}: {news(row)}")
            finally:
                threads.shutdown(wait=False, cancel_futures=True)
    except KeyboardInterrupt:
        progress("interrupted; the same command resumes")
    return rows


@contextmanager
def _local(rows: int, preload: Callable[[], None], jobs: int, reuse: bool) -> Iterator[_Crew]:
    zygote = Zygote(preload)
    workers = [Worker(zygote) for _ in range(jobs if reuse else rows)]
    idle: LifoQueue[Worker] = LifoQueue()
    for worker in workers:
        idle.put(worker)

    def work(job: Job) -> Row | None:
        worker = idle.get()
        try:
            return job(worker)
        finally:
            if reuse:
                idle.put(worker)
            else:
                worker.close()

    try:
        yield jobs, work
    finally:
        for worker in workers:
            worker.close()


@contextmanager
def _remote(order: Order, preload: Callable[[], None], jobs: int, reuse: bool, progress: Progress) -> Iterator[_Crew]:
    with joined(order, preload, jobs, reuse, progress) as cluster:
        yield cluster.width, lambda job: job(cluster)


def share_cores(jobs: int) -> None:
    """For a worker to call before it compiles."""
    if jobs > 1:
        threads = os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the jobs fill the cores already
        inductor_api.compile_on(int(threads))
