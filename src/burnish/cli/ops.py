"""`burnish ops`."""

from typing import Annotated

import typer

from burnish.cli.options import (
    Device,
    Json,
)
from burnish.cli.process import stdout_kept_clean, time_limit


def ops(
    name: Annotated[str | None, typer.Argument(help="One op, to describe or to time.")] = None,
    measure: Annotated[bool, typer.Option("--bench", help="Check and time each case, beside a peer.")] = False,
    case: Annotated[str | None, typer.Option(help="The one case of the op to time.")] = None,
    device: Device = "auto",
    timeout: Annotated[float | None, typer.Option(min=0, metavar="SECONDS", help="Give up after this long.")] = None,
    as_json: Json = False,
) -> None:
    """List, describe or benchmark the library's ops. The exit status is 1 if a kernel gives a wrong result."""
    with stdout_kept_clean(), time_limit(timeout):
        from burnish.core.strict_json import to_json
        from burnish.report.op_library import any_wrong, describe, survey

        rows = survey(name, device, measure, case)
    print(to_json(rows, indent=2) if as_json else describe(rows, in_full=name is not None))
    raise typer.Exit(int(any_wrong(rows)))
