"""Candidates from the pooling template. Each is a module that needs only torch and triton."""

from collections.abc import Sequence

from torch.fx import Node

from burnish.codegen.pool.match import find
from burnish.codegen.pool.spec import Pool, describe
from burnish.codegen.pool.tiling import WARPS, Tiling, tilings
from burnish.codegen.pool.unroll import unroll
from burnish.codegen.rendering import environment
from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.codegen.surround import LEAST_BYTES
from burnish.codegen.template import Template
from burnish.core.device import Card
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32

_UNROLLED_TAPS = 25  # up to here Inductor unrolls a window, and loads vectors if channels are innermost
_TEMPLATES = environment("burnish.codegen.pool")


def candidates(nodes: Sequence[Node], tf32: Tf32, card: Card) -> list[Candidate]:
    """The few tilings that are worth compiling for a pooling region, best guess first."""
    pool = describe(nodes)
    is_small = sum(spec.nbytes for spec in pool.inputs + pool.outputs) < LEAST_BYTES
    shares_taps = any(axis.reads(0)[-1] >= axis.reads(1)[0] for axis in pool.axes)
    if is_small or (pool.channels > 1 and pool.taps <= _UNROLLED_TAPS and not shares_taps):
        return []
    return [render(pool, tiling) for tiling in tilings(pool, card)]


def render(pool: Pool, tiling: Tiling) -> Candidate:
    lines, results = unroll(pool, tiling) if tiling.form == "block" else ([], {})
    source = _TEMPLATES.get_template("module.py.j2").render(
        pool=pool,
        tiling=tiling,
        lines=lines,
        results=results,
        counts=tiling.counts(pool),
        total=tiling.total(pool),
        programs=cdiv(tiling.total(pool), tiling.jobs),
        furthest=_furthest(pool, tiling),
        swept=next_power_of_2(pool.axes[-1].taps),
        warps=WARPS,
    )
    return Candidate(str(tiling), "kernel", source)


def _furthest(pool: Pool, tiling: Tiling) -> list[int]:
    """The largest coordinate along each axis that `tap` is given, before its shift."""
    blocks = zip(pool.axes, tiling.counts(pool), tiling.block, strict=True)
    corners = [(count - 1) * size * axis.stride for axis, count, size in blocks]
    if tiling.form == "sweep":
        return [corner + (axis.taps - 1) * axis.dilation for corner, axis in zip(corners, pool.axes, strict=True)]
    return [*corners[:-1], corners[-1] + tiling.vector - 1]


TEMPLATE = Template(find, candidates)
