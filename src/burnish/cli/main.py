"""The commands. Each imports its work when it runs, so that `--help` is instant."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from burnish import BurnishError, __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Problem = Annotated[Path, typer.Argument(help="A KernelBench, GPU MODE, FlashInfer-Bench or SOL-ExecBench problem.")]
Case = Annotated[str | None, typer.Option(help="One size of a problem that has several.")]
Baseline = Annotated[
    str, typer.Option(help="eager; compile, which adds torch.compile; all, which adds max-autotune; or auto.")
]
Backward = Annotated[bool, typer.Option("--backward", help="Check and time the gradients too.")]
MemoryGb = Annotated[float | None, typer.Option(help="Host memory for a candidate. By default, half of all.")]
Budget = Annotated[
    float, typer.Option(min=0, metavar="SECONDS", help="Time for tuning; baselines and checks come on top.")
]
AllowTf32 = Annotated[bool, typer.Option("--allow-tf32", help="Let float32 products use TF32, on every side.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else on standard output.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"burnish {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Make a PyTorch model faster, with proof that it is right and beats torch.compile."""


@app.command()
def optimize(
    target: Annotated[str, typer.Argument(help="A problem file, hf:NAME or timm:NAME. NAME is a hub's or a folder.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Save the plan in this folder.")] = None,
    case: Case = None,
    device: Device = "auto",
    budget: Budget = 60,
    baseline: Annotated[str, typer.Option(help="compile: eager and torch.compile; all adds max-autotune.")] = "compile",
    timeout: Annotated[float | None, typer.Option(min=0, metavar="SECONDS", help="Give up after this long.")] = None,
    allow_tf32: AllowTf32 = False,
    precision: Annotated[str, typer.Option(help="strict, or what every side may use: tf32, bf16 or fp8.")] = "strict",
    freeze: Annotated[bool, typer.Option("--freeze", help="Let every side fold and repack weights once.")] = False,
    random_weights: Annotated[bool, typer.Option("--random-weights", help="Fetch only a hub model's config.")] = False,
    dtype: Annotated[str | None, typer.Option(help="Of a hub model: fp32, fp16 or bf16. By default its own.")] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Of a hub model's call; 1 by default.")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, help="In each sequence of that call; 128 by default.")] = None,
    as_json: Json = False,
) -> None:
    """Optimize one model and report on it. Ctrl-C ends the tuning and keeps what was found."""
    with _stdout_kept_clean(), _time_limit(timeout):
        from rich.console import Console

        from burnish.batch.results import to_json
        from burnish.batch.single import Settings, optimize_target
        from burnish.formats.hubs import Sizing

        settings = Settings(device, budget, allow_tf32, baseline, precision, freeze)
        explanation = optimize_target(target, settings, case, Sizing(random_weights, dtype, batch, tokens), out)
    if as_json:
        print(to_json(explanation.to_dict(), indent=2))
    elif sys.stdout.isatty():
        Console().print(explanation)
    else:
        print(explanation)


@app.command()
def check(
    problem: Problem,
    candidate: Annotated[Path, typer.Argument(help="A solution in the problem's format, such as a `ModelNew`.")],
    case: Case = None,
    device: Device = "auto",
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For loading the candidate, and each call.")] = 300,
    memory_gb: MemoryGb = None,
    baseline: Baseline = "auto",
    allow_tf32: AllowTf32 = False,
    backward: Backward = False,
    sweep: Annotated[bool, typer.Option("--sweep", help="Also try other sizes, strides and alignments.")] = False,
    sanitize: Annotated[bool, typer.Option("--sanitize", help="Also run compute-sanitizer.")] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Also run Nsight Compute.")] = False,
    seed: Annotated[int | None, typer.Option(help="Of the inputs, to replay a verdict. Random by default.")] = None,
    as_json: Json = False,
) -> None:
    """Judge one candidate. The exit status is 0 if it is accepted, 1 if rejected, 2 if it could not be judged."""
    with _stdout_kept_clean():
        from burnish.referee.options import Options

        asked = {"backward": backward, "sweep": sweep, "sanitize": sanitize, "profile": profile, "progress": True}
        options = Options(
            timeout=timeout, memory_gb=memory_gb, baseline=baseline, allow_tf32=allow_tf32, seed=seed, **asked
        )

        from burnish.batch.checking import check_file
        from burnish.batch.results import to_json

        judgement = check_file(problem, candidate, device, options, case)
    print(to_json(judgement.to_dict(), indent=2) if as_json else judgement)
    raise typer.Exit({"accepted": 0, "rejected": 1, "not-judged": 2}[judgement.status])


@app.command()
def bench(
    paths: Annotated[list[Path], typer.Argument(help="Problems, or folders of them.")],
    out: Annotated[Path, typer.Option(help="Gets one line of JSON a problem. Problems that it has are skipped.")],
    candidates: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Judge the solutions in this folder, and optimize nothing.")
    ] = None,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Take every Nth problem, from the Ith on.")] = "1/1",
    jobs: Annotated[int, typer.Option(min=1, help="Problems in progress at once. They take turns on the device.")] = 1,
    device: Device = "auto",
    budget: Budget = 60,
    timeout: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="For one problem (900), or for one step of a candidate (300)."),
    ] = None,
    memory_gb: MemoryGb = None,
    baseline: Baseline = "auto",
    allow_tf32: AllowTf32 = False,
    backward: Backward = False,
    as_json: Json = False,
) -> None:
    """Optimize many models, or score many solutions. A failure is a row, and the same command resumes."""
    if candidates is None and (memory_gb or backward):
        raise BurnishError("--backward and --memory-gb are for scoring solutions. Add --candidates DIR.")
    with _stdout_kept_clean():
        from burnish.batch import many, results, scoring, single
        from burnish.referee.options import Options

        if candidates is None:
            settings = single.Settings(device, budget, allow_tf32, baseline)
            totals = many.totals(many.bench(paths, out, shard, settings, 900 if timeout is None else timeout, jobs))
            text = "{problems} problems: {improved} improved, {kept-baseline} kept their baseline, {failed} failed. "
            text = (text + "Geomean {geomean:.2f}x, median {median:.2f}x.").format_map(totals)
        else:
            timeout = Options.timeout if timeout is None else timeout
            options = Options(
                timeout=timeout, memory_gb=memory_gb, baseline=baseline, allow_tf32=allow_tf32, backward=backward
            )
            scored = scoring.score(paths, candidates, out, shard, device, options, jobs)
            totals, text = scored.to_dict(), str(scored)
    print(results.to_json(totals, indent=2) if as_json else text)


@app.command()
def ops(
    name: Annotated[str | None, typer.Argument(help="One op, to describe or to time.")] = None,
    measure: Annotated[bool, typer.Option("--bench", help="Check and time each case, beside a peer.")] = False,
    case: Annotated[str | None, typer.Option(help="The one case of the op to time.")] = None,
    device: Device = "auto",
    timeout: Annotated[float | None, typer.Option(min=0, metavar="SECONDS", help="Give up after this long.")] = None,
    as_json: Json = False,
) -> None:
    """List, describe or benchmark the library's ops. The exit status is 1 if a kernel gives a wrong result."""
    with _stdout_kept_clean(), _time_limit(timeout):
        from burnish.batch.results import to_json
        from burnish.report.op_library import any_wrong, describe, survey

        rows = survey(name, device, measure, case)
    print(to_json(rows, indent=2) if as_json else describe(rows, in_full=name is not None))
    raise typer.Exit(int(any_wrong(rows)))


@app.command()
def doctor(device: Device = "auto", as_json: Json = False) -> None:
    """Say what this machine can do, and what it lacks."""
    with _stdout_kept_clean():
        from burnish.batch.results import to_json
        from burnish.report.doctor import describe, examine

        findings = examine(device)
    print(to_json(findings, indent=2) if as_json else describe(findings))


@contextmanager
def _stdout_kept_clean() -> Iterator[None]:
    """Whatever models, compilers and their subprocesses print goes to standard error."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def _time_limit(seconds: float | None) -> Iterator[None]:
    """Ends the process, since a call that hangs in native code cannot be interrupted."""

    def give_up() -> None:
        print(
            f"burnish: Not done after {seconds:g} s. Raise --timeout, or lower --budget.", file=sys.stderr, flush=True
        )
        os._exit(2)

    timer = threading.Timer(seconds or 0, give_up)
    if seconds is not None:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def main() -> None:
    try:
        app(prog_name="burnish")
    except BurnishError as error:
        print(f"burnish: {error}", file=sys.stderr)
        sys.exit(2)
