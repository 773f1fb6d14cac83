"""`burnish doctor`."""

from burnish.cli.options import (
    Device,
    Json,
)
from burnish.cli.process import stdout_kept_clean


def doctor(device: Device = "auto", as_json: Json = False) -> None:
    """Say what this machine can do, and what it lacks."""
    with stdout_kept_clean():
        from burnish.core.strict_json import to_json
        from burnish.report.doctor import describe, examine

        findings = examine(device)
    print(to_json(findings, indent=2) if as_json else describe(findings))
