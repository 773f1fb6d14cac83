"""`burnish export`."""

from pathlib import Path
from typing import Annotated

import typer

from burnish.cli.options import (
    Json,
)
from burnish.cli.process import stdout_kept_clean


def export(
    kind: Annotated[str, typer.Argument(help="kernels, steps, pairs, lessons or restrictions.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Gets one line of JSON a row.")],
    runs: Annotated[list[str] | None, typer.Option("--run", help="One run, not all. It may be repeated.")] = None,
    as_json: Json = False,
) -> None:
    """Write the searches in the store as data to train a model on, or what they have taught."""
    with stdout_kept_clean():
        from burnish.batch.searching import write_lines
        from burnish.core.strict_json import to_json
        from burnish.explore.export import rows

        count = write_lines(out, (to_json(row) + "\n" for row in rows(kind, runs or ())))
    print(to_json({"rows": count, "out": str(out)}) if as_json else f"Wrote {count} row(s) to {out}.")
