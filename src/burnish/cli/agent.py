"""`burnish agent` and `burnish mcp`."""

from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from burnish.cli.options import (
    AllowTf32,
    Baseline,
    Batch,
    Budget,
    Case,
    Device,
    Dtype,
    Json,
    MemoryGb,
    Profile,
    RandomWeights,
    StepTimeout,
    Subject,
    Target,
    Tokens,
)
from burnish.cli.process import stdout_kept_clean, time_limit

if TYPE_CHECKING:
    from burnish.agents.steps import Steps

app = typer.Typer(no_args_is_help=True, help="The steps of writing a kernel, for a coding agent or by hand.")


@app.command()
def regions(
    target: Target,
    case: Case = None,
    device: Device = "auto",
    budget: Budget = 60,
    timeout: Annotated[float | None, typer.Option(min=0, metavar="SECONDS", help="Give up after this long.")] = None,
    allow_tf32: AllowTf32 = False,
    random_weights: RandomWeights = False,
    dtype: Dtype = None,
    batch: Batch = None,
    tokens: Tokens = None,
    as_json: Json = False,
) -> None:
    """List a model's regions, those furthest above their floor first."""
    with stdout_kept_clean(), time_limit(timeout):
        from burnish.agents import text
        from burnish.formats.hubs import Sizing

        sizing = Sizing(random_weights, dtype, batch, tokens)
        found = _steps(device, allow_tf32=allow_tf32).regions(target, budget, case, sizing)
    _show(found, as_json, text.regions)


@app.command()
def problem(
    problem: Subject,
    case: Case = None,
    device: Device = "auto",
    baseline: Baseline = "auto",
    allow_tf32: AllowTf32 = False,
    as_json: Json = False,
) -> None:
    """Show a problem, its best source so far, and lessons from similar ones."""
    with stdout_kept_clean():
        from burnish.agents import text

        found = _steps(device, baseline=baseline, allow_tf32=allow_tf32).problem(problem, case)
    _show(found, as_json, text.problem)


@app.command()
def submit(
    problem: Subject,
    candidate: Annotated[Path, typer.Argument(help="One Python file, or a schedule as JSON.")],
    idea: Annotated[str, typer.Option(help="The change in a line, which becomes a lesson if it helps.")] = "",
    case: Case = None,
    device: Device = "auto",
    timeout: StepTimeout = 120,
    memory_gb: MemoryGb = None,
    baseline: Baseline = "auto",
    allow_tf32: AllowTf32 = False,
    profile: Profile = False,
    as_json: Json = False,
) -> None:
    """Judge a solution and remember it. The exit status is that of `check`."""
    with stdout_kept_clean():
        from burnish.explore.subjects import read_candidate

        asked = {"baseline": baseline, "allow_tf32": allow_tf32, "profile": profile}
        steps = _steps(device, timeout=timeout, memory_gb=memory_gb, **asked)
        found = steps.submit(problem, read_candidate(candidate), idea, case)
    _show(found, as_json, itemgetter("feedback"))
    raise typer.Exit({True: 0, False: 1, None: 2}[found["accepted"]])


@app.command()
def keep(
    problem: Subject,
    forget: Annotated[bool, typer.Option("--forget", help="Take a region's kept winner out of the store.")] = False,
    case: Case = None,
    device: Device = "auto",
    timeout: StepTimeout = 120,
    baseline: Baseline = "auto",
    allow_tf32: AllowTf32 = False,
    as_json: Json = False,
) -> None:
    """Judge the best solution again, and let `optimize` use it for its region. The exit status is 1 if none wins."""
    with stdout_kept_clean():
        from burnish.agents import text

        steps = _steps(device, timeout=timeout, baseline=baseline, allow_tf32=allow_tf32)
        found = steps.forget(problem) if forget else steps.keep(problem, case)
    _show(found, as_json, text.keeping)
    raise typer.Exit(0 if forget or found["kept"] else 1)


def mcp(
    device: Device = "auto",
    timeout: StepTimeout = 120,
    memory_gb: MemoryGb = None,
    baseline: Baseline = "auto",
    allow_tf32: AllowTf32 = False,
    profile: Profile = False,
) -> None:
    """Offer the steps of `agent` as an MCP server on standard input and output."""
    with stdout_kept_clean():
        from burnish.agents.server import serve

        asked = {"baseline": baseline, "allow_tf32": allow_tf32, "profile": profile}
        steps = _steps(device, timeout=timeout, memory_gb=memory_gb, **asked)
    serve(steps)


def _steps(device: str, **options: Any) -> "Steps":
    from burnish.agents.steps import Steps
    from burnish.core.device import resolve_device
    from burnish.core.progress import Progress
    from burnish.explore import credentials
    from burnish.referee.options import Options

    credentials.withdraw()
    return Steps(str(resolve_device(device)), Options(**options), Progress(True))


def _show(found: Any, as_json: bool, in_words: Callable[[Any], str]) -> None:
    from burnish.core.strict_json import to_json

    print(to_json(found, indent=2) if as_json else in_words(found))
