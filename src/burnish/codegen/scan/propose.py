"""Candidates from the scan template. Each is a module that needs only torch and triton."""

import math
from collections.abc import Sequence

from torch.fx import Node

from burnish.codegen.pointwise import TRITON_DTYPES
from burnish.codegen.rendering import environment
from burnish.codegen.scan.match import find
from burnish.codegen.scan.spec import Scan, describe
from burnish.codegen.scan.tiling import Tiling, tilings
from burnish.codegen.sizes import cdiv
from burnish.codegen.surround import LEAST_BYTES
from burnish.codegen.template import Template
from burnish.core.device import Card
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32

# Contiguous rows that are left to Inductor. It scans a short one as one tile, which is all that a walk would do.
# logcumsumexp is bound by arithmetic at any length, and these kernels have no less of it.
_LONGEST_LEFT = {"cumsum": 1024, "cumprod": 1024, "logcumsumexp": math.inf}
_TEMPLATES = environment("burnish.codegen.scan")


def candidates(nodes: Sequence[Node], tf32: Tf32, card: Card) -> list[Candidate]:
    """The few tilings that are worth compiling for a scan region, best guess first."""
    scan = describe(nodes)
    is_small = sum(spec.nbytes for spec in scan.inputs + scan.outputs) < LEAST_BYTES
    is_plain = not scan.across and not scan.is_shifted
    if is_small or (is_plain and len(scan.extent) <= _LONGEST_LEFT.get(scan.kind, 0)):
        return []
    return [render(scan, tiling) for tiling in tilings(scan, card)]


def render(scan: Scan, tiling: Tiling) -> Candidate:
    source = _TEMPLATES.get_template("module.py.j2").render(
        scan=scan,
        tiling=tiling,
        dtype=TRITON_DTYPES[scan.dtype],
        tiles=tiling.tiles(scan),
        bands=tiling.bands(scan),
        segment=cdiv(tiling.tiles(scan), tiling.segments),
        in_quads=scan.backwards and not scan.across,
    )
    return Candidate(str(tiling), "kernel", source)


TEMPLATE = Template(find, candidates)
