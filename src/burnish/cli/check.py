"""`burnish check`."""

from pathlib import Path
from typing import Annotated

import typer

from burnish.cli.options import (
    AllowTf32,
    Backward,
    Baseline,
    Case,
    Device,
    Json,
    MemoryGb,
    Problem,
    Profile,
    StepTimeout,
)
from burnish.cli.process import stdout_kept_clean


def check(
    problem: Problem,
    candidate: Annotated[Path, typer.Argument(help="A solution in the problem's format, such as a `ModelNew`.")],
    case: Case = None,
    device: Device = "auto",
    timeout: StepTimeout = 300,
    memory_gb: MemoryGb = None,
    baseline: Baseline = "auto",
    allow_tf32: AllowTf32 = False,
    backward: Backward = False,
    sweep: Annotated[bool, typer.Option("--sweep", help="Also try other sizes, strides and alignments.")] = False,
    sanitize: Annotated[bool, typer.Option("--sanitize", help="Also run compute-sanitizer.")] = False,
    profile: Profile = False,
    seed: Annotated[int | None, typer.Option(help="Of the inputs, to replay a verdict. Random by default.")] = None,
    as_json: Json = False,
) -> None:
    """Judge one candidate. The exit status is 0 if it is accepted, 1 if rejected, 2 if it could not be judged."""
    with stdout_kept_clean():
        from burnish.referee.options import Options

        asked = {"backward": backward, "sweep": sweep, "sanitize": sanitize, "profile": profile, "progress": True}
        options = Options(
            timeout=timeout, memory_gb=memory_gb, baseline=baseline, allow_tf32=allow_tf32, seed=seed, **asked
        )

        from burnish.batch.checking import check_file
        from burnish.core.strict_json import to_json

        judgement = check_file(problem, candidate, device, options, case)
    print(to_json(judgement.to_dict(), indent=2) if as_json else judgement)
    raise typer.Exit({"accepted": 0, "rejected": 1, "not-judged": 2}[judgement.status])
