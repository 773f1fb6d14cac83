"""Fills the tables on a GPU.

Compiling a tiling takes far longer than timing it. So each worker compiles the tilings of one race, and then waits for
its turn on the card, where they go through the tuner's own check and timer. Only held-out shapes get every tiling.
"""

import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from random import Random

from burnish.codegen.build import build, preload
from burnish.codegen.matmul.estimate import estimate_us
from burnish.codegen.matmul.render import render
from burnish.codegen.matmul.space import all_tilings
from burnish.codegen.matmul.tiling import Tiling
from burnish.core.device import Card, resolve_device
from burnish.core.nouns import Candidate
from burnish.core.progress import Progress
from burnish.judge import bench
from burnish.judge.lease import Lease
from burnish.judge.workers import Worker, WorkerError
from burnish.search.executor import shared_zygote
from burnish.search.tuner import software_versions
from ranking import shapes, tables
from ranking.shapes import Shape
from ranking.tables import Results, Table

RACE = {"bf16": 16, "fp32": 10, "tf32": 10}  # tilings in one, which is also the sample of a shape for training
FINALISTS = 10
FAVOURITES = 2  # the estimate's first, which every sample has
BIAS = 4  # the chance to be sampled falls with this power of the estimate: the order of slow tilings matters little
SAMPLES_A_TABLE = 6  # between two exhaustive tables, so that a short run has some of both
COMPILE_S, DEVICE_S = 60, 8  # time limits of a step


class Campaign:
    def __init__(self, path: Path, workers: int) -> None:
        zygote, self._device = shared_zygote(), resolve_device("cuda")
        self._path, self._card, self._lease = path, Card.of(self._device), Lease(self._device)
        self._tables = tables.read(path) if path.exists() else {}
        if any((each.card, each.software) != (self._card, software_versions()) for each in self._tables.values()):
            sys.exit(f"{path} was measured with another card or other software. Name another file.")
        self._workers = [Worker(zygote) for _ in range(min(workers, len(os.sched_getaffinity(0))))]
        self._races, self._lock, self._over = self._plan(), threading.Lock(), False
        self._progress = Progress(shown=True)

    def run(self, deadline: float) -> None:
        with ThreadPoolExecutor(len(self._workers)) as threads:
            try:
                running = [threads.submit(self._work, worker) for worker in self._workers]
                ended = wait(running, deadline - time.monotonic(), "FIRST_EXCEPTION").done
            finally:
                self._over = True
                for worker in self._workers:
                    worker.close()
        for each in ended:
            each.result()
        found = self._tables.values()
        complete = sum(table.had_final for table in found)
        samples = sum(bool(table.times) and not table.is_held_out for table in found)
        timed, tried = (sum(len(getattr(table, name)) for table in found) for name in ("times", "results"))
        print(f"{complete} of {len(shapes.HELD_OUT)} held-out tables, {samples} shapes for training.")
        print(f"{timed} tilings were timed, and {tried - timed} refused. The card was held {self._lease.held_s:.0f} s.")

    def _plan(self) -> Iterator[tuple[Table, Sequence[Tiling]]]:
        training = shapes.for_training()
        mixed = (each for held in shapes.HELD_OUT for each in (held, *itertools.islice(training, SAMPLES_A_TABLE)))
        for shape in itertools.chain(mixed, training):
            if shape in self._tables and shape not in shapes.HELD_OUT:
                continue
            space = all_tilings(shape.matmul, self._card)
            table = self._tables.setdefault(shape, Table(shape, self._card, software_versions(), len(space)))
            table.shape = shape  # which is traced already: threads cannot trace at once
            if not table.is_held_out:
                yield table, sample(shape, space, self._card)
            elif not table.had_final:
                left = [tiling for tiling in space if tiling not in table.results]
                count = max(-(-len(left) // RACE[shape.arithmetic]), 1)
                yield from ((table, left[first::count]) for first in range(count))  # each has fast and slow ones

    def _work(self, worker: Worker) -> None:
        with self._lock:
            problem = shapes.HELD_OUT[0].region.problem
        # This loads the device code that checking and timing need, while the others still do the same.
        eager = Candidate("eager", "kernel", problem.source)
        worker.call(bench.check, problem, self._device, eager, timeout=COMPILE_S)
        worker.call(bench.screen, problem, self._device, [eager], timeout=COMPILE_S)
        while not self._over:
            with self._lock:
                table, entrants = next(self._races, (None, ()))
            if table is None:
                return
            if self._record(table, self._race(worker, table.shape, entrants), final=False):
                finalists = sorted(table.times, key=table.times.__getitem__)[:FINALISTS]
                self._record(table, self._race(worker, table.shape, finalists), final=True)

    def _record(self, table: Table, results: Results, final: bool) -> bool:
        """Returns whether this has completed a held-out table."""
        with self._lock:
            if self._over:  # the workers were killed, which is no fault of these tilings
                return False
            table.record(self._path, results, final)
            faults = [f"; {tiling}: {why}" for tiling, why in results.items() if isinstance(why, str)]
            shown = [fault for fault in faults if " spills " not in fault][:1]
            if shown or final or not table.is_held_out:
                self._progress(f"{table.shape}: {len(table.times)} of {table.size} timed{''.join(shown):.200}")
            return table.is_held_out and table.is_exhaustive

    def _race(self, worker: Worker, shape: Shape, entrants: Sequence[Tiling]) -> Results:
        problem, device, card = shape.region.problem, self._device, self._card
        kernels = {each: Candidate(str(each), "kernel", render(shape.matmul, each, card)) for each in entrants}
        results: Results = {}
        suspects: list[Tiling] = []
        try:
            for tiling, kernel in kernels.items():
                suspects = [tiling]
                binaries = worker.call(build, kernel, problem.inputs, card.arch, timeout=COMPILE_S)
                if objection := next(filter(None, (binary.objection(card) for binary in binaries)), None):
                    results[tiling] = objection
                else:
                    worker.call(preload, kernel, problem.inputs, timeout=COMPILE_S)
            with self._lease.hold():
                for tiling in [each for each in kernels if each not in results]:
                    suspects = [tiling]
                    verdict = worker.call(bench.check, problem, device, kernels[tiling], timeout=DEVICE_S)
                    if not verdict.accepted:
                        results[tiling] = verdict.reason
                suspects = right = [each for each in kernels if each not in results]
                racers = [kernels[each] for each in right]
                times = worker.call(bench.screen, problem, device, racers, timeout=DEVICE_S) if right else []
                worker.call(bench.clear, timeout=DEVICE_S)
        except WorkerError as error:
            results |= dict.fromkeys(suspects, str(error))
            others = [each for each in kernels if each not in results]
            return results | self._race(worker, shape, others) if suspects and others and not self._over else results
        return results | {tiling: round(1e3 * ms, 3) for tiling, ms in zip(right, times, strict=True)}


def sample(shape: Shape, space: Sequence[Tiling], card: Card) -> list[Tiling]:
    """`space` starts with the estimate's favourites."""
    random = Random(str(shape))

    def wait_for(tiling: Tiling) -> float:
        return random.expovariate(1) * estimate_us(tiling.oriented(shape.matmul), tiling, card) ** BIAS

    return [*space[:FAVOURITES], *sorted(space[FAVOURITES:], key=wait_for)][: RACE[shape.arithmetic]]
