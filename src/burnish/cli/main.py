"""The commands. Each imports its work when it runs, so that `--help` is instant."""

import gc
import sys
from typing import Annotated

import typer

from burnish import BurnishError, __version__
from burnish.cli import agent, bench, check, doctor, export, ops, optimize, report, search

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    optimize.optimize,
    check.check,
    search.search,
    bench.bench,
    ops.ops,
    report.report,
    doctor.doctor,
    export.export,
    agent.mcp,
):
    app.command()(command)
app.add_typer(agent.app, name="agent")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"burnish {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Make a PyTorch model faster, with proof that it is right and beats torch.compile."""


def main() -> None:
    try:
        app(prog_name="burnish")
    except BurnishError as error:
        print(f"burnish: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # or Python would take a second to collect PyTorch's objects on its way out
