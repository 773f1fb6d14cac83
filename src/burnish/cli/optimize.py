"""`burnish optimize`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from burnish import BurnishError
from burnish.cli.options import (
    AllowTf32,
    Batch,
    Budget,
    Case,
    Device,
    Dtype,
    Json,
    Languages,
    Llm,
    LlmTokens,
    LlmUrl,
    RandomWeights,
    Target,
    Tokens,
)
from burnish.cli.process import stdout_kept_clean, time_limit


def optimize(
    target: Target,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Save the plan in this folder.")] = None,
    case: Case = None,
    device: Device = "auto",
    budget: Budget = 60,
    baseline: Annotated[str, typer.Option(help="compile: eager and torch.compile; all adds max-autotune.")] = "compile",
    timeout: Annotated[float | None, typer.Option(min=0, metavar="SECONDS", help="Give up after this long.")] = None,
    allow_tf32: AllowTf32 = False,
    precision: Annotated[str, typer.Option(help="strict, or what every side may use: tf32, bf16 or fp8.")] = "strict",
    freeze: Annotated[bool, typer.Option("--freeze", help="Let every side fold and repack weights once.")] = False,
    random_weights: RandomWeights = False,
    dtype: Dtype = None,
    batch: Batch = None,
    tokens: Tokens = None,
    llm: Llm = None,
    llm_url: LlmUrl = None,
    llm_budget: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="For the model's search; 600 by default.")
    ] = None,
    llm_trials: Annotated[int | None, typer.Option(min=0, help="The budget of its trials.")] = None,
    llm_tokens: LlmTokens = None,
    languages: Languages = None,
    as_json: Json = False,
) -> None:
    """Optimize one model and report on it. Ctrl-C ends the tuning and keeps what was found."""
    if llm is None and (languages or any(each is not None for each in (llm_url, llm_budget, llm_trials, llm_tokens))):
        raise BurnishError("--language and the options that start with --llm- are for a language model. Add --llm.")
    with stdout_kept_clean(), time_limit(timeout):
        from rich.console import Console

        from burnish.batch.single import Settings, optimize_target
        from burnish.core.strict_json import to_json
        from burnish.explore import credentials
        from burnish.explore.chat import Endpoint
        from burnish.explore.moves import Budget as Limits
        from burnish.explore.searching import Method
        from burnish.formats.hubs import Sizing

        if llm is not None:
            credentials.withdraw()
        limits = Limits.of(600 if llm_budget is None else llm_budget, llm_trials, llm_tokens)
        search = (
            None
            if llm is None
            else Method(endpoint=Endpoint.of(llm, llm_url), languages=languages or (), budget=limits)
        )
        settings = Settings(device, budget, allow_tf32, baseline, precision, freeze, search)
        explanation = optimize_target(target, settings, case, Sizing(random_weights, dtype, batch, tokens), out)
    if as_json:
        print(to_json(explanation.to_dict(), indent=2))
    elif sys.stdout.isatty():
        Console().print(explanation)
    else:
        print(explanation)
