"""`burnish search` for a file or a region, `burnish.reward`, and the files that they write."""

import importlib
import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from burnish import formats
from burnish.batch.cluster import Cluster, Order, joined
from burnish.batch.pool import share_cores
from burnish.batch.scoring import judging_limit_s
from burnish.batch.single import choose
from burnish.core import source
from burnish.core.device import resolve_device
from burnish.core.errors import BurnishError
from burnish.core.progress import Progress
from burnish.explore.credentials import scrubbed
from burnish.explore.languages import Assembler
from burnish.explore.moves import Panel
from burnish.explore.regions import PREFIX, RegionSubject
from burnish.explore.rewards import heard, reward_of
from burnish.explore.searching import Method, Result, search
from burnish.explore.subjects import FileSubject, Subject, read_candidate
from burnish.judge.bench import PROTOCOL
from burnish.judge.state import RandomState
from burnish.judge.workers import WorkerError
from burnish.referee.judgement import Judgement
from burnish.referee.options import Options
from burnish.referee.remote import zygote_for
from burnish.search.tuner import software_versions
from burnish.store.journal import Trial


def subject_of(problem: str, device: str, options: Options, case: str | None = None) -> Subject:
    """`problem` is a path, or a name that `burnish agent regions` gave."""
    resolved = resolve_device(device)
    if problem.startswith(PREFIX):
        if case is not None:
            raise BurnishError(f"{problem} has one size, so leave --case out.")
        return RegionSubject(problem, resolved, options)
    tasks = formats.tasks(Path(problem))
    zygote_for(resolved)  # its imports overlap the loading of the problem
    return FileSubject(tasks if case is None else [choose(tasks, case)], Path(problem), resolved, options)


def search_problem(
    problem: str,
    device: str,
    options: Options,
    case: str | None,
    method: Method,
    out: Path | None,
    progress: Progress,
    ray: str | None = None,
    jobs: int = 1,
) -> Result:
    if out is not None:
        _check_writable(out)
        if out.resolve() == Path(problem).resolve():
            raise BurnishError(f"{out} is the problem itself, and would be lost. Choose another --out.")
    subject, panel = subject_of(problem, device, options, case), None
    with ExitStack() as stack:
        if ray is not None:
            order = Order(ray, device, [] if isinstance(subject, RegionSubject) else [Path(problem)])
            preload = partial(importlib.import_module, __name__)
            cluster = stack.enter_context(joined(order, preload, jobs, True, progress))
            panel = Panel(partial(_judge_on, cluster, jobs, subject), cluster.width)
        result = search(subject, method, progress, panel)
    if out is not None and result.best:
        write_lines(out, [read_candidate(Path(result.best["source"]))])
        return replace(result, best=result.best | {"source": str(out)})
    return result


def _judge_on(cluster: Cluster, jobs: int, subject: Subject, candidate: Path, seed: int | None) -> Judgement:
    text, limit = candidate.read_bytes().decode(), judging_limit_s(subject.options, len(subject.tasks))
    try:
        return cluster.call(_judge_copy, subject, candidate, text, seed, jobs, timeout=limit)
    except WorkerError as error:
        reason = f"the judge failed: {error}"
        return Judgement(subject.card.name, software_versions(), PROTOCOL, seed or 0, reason=reason)


def _judge_copy(subject: Subject, original: Path, text: str, seed: int | None, jobs: int) -> Judgement:
    """On a node, whose store is its own. The command to replay a fault is for the machine that has the original."""
    share_cores(jobs)
    found = subject.judge(copy := source.save(text), seed)
    for diagnosis in filter(None, (each.diagnosis for each in (found, *found.cases))):
        diagnosis.replay = diagnosis.replay and diagnosis.replay.replace(str(copy), str(original))
    return found


def reward(
    problem: str | os.PathLike[str],
    answer: str,
    *,
    device: str = "auto",
    case: str | None = None,
    timeout: float = 120,
    memory_gb: float | None = None,
    baseline: str = "auto",
    allow_tf32: bool = False,
) -> float | None:
    """The judge's verdict on a model's answer to the problem at a path, as a number to train on.

    `answer` is Python source, a schedule, or a reply with blocks of code. The result is 0 if it is wrong or has no
    code, and `0.25 + 0.75 * s / (1 + s)` if it is right, where `s` is the low end of its speedup's interval. It is None
    if this machine cannot judge it. Bad input, which a wrong answer is not, raises `BurnishError`.
    """
    if not isinstance(problem, str | os.PathLike) or not isinstance(answer, str):
        kinds = f"{type(problem).__name__} and {type(answer).__name__}"
        raise BurnishError(f"Pass the path of a problem and the text of an answer, not {kinds}.")
    options = Options(timeout=timeout, memory_gb=memory_gb, baseline=baseline, allow_tf32=allow_tf32)
    random_state = RandomState(resolve_device(device))  # a problem seeds the generators, which a trainer samples from
    try:
        subject = subject_of(os.fspath(problem), device, options, case)
        proposal = Assembler(subject).from_text(scrubbed(answer))
    finally:
        random_state.undo()
    if not proposal.source.strip():
        return 0.0
    trial = heard(Trial(number=0), subject.judge(source.save(proposal.source), None))
    return None if trial.status == "not-judged" else reward_of(trial)


def _check_writable(out: Path) -> None:
    nearest = next(each for each in out.absolute().parents if each.exists())
    if out.is_dir() or not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise BurnishError(f"Cannot write the file {out}. Choose another --out.")


def write_lines(out: Path, lines: Iterable[str]) -> int:
    """The file appears whole or not at all. Returns how many there were."""
    _check_writable(out)
    count = 0
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".burnish-") as folder:
            with Path(folder, "draft").open("w", encoding="utf-8") as draft:
                for line in lines:
                    draft.write(line)
                    count += 1
            Path(folder, "draft").replace(out)
    except OSError as error:
        raise BurnishError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    return count
