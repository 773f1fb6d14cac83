"""The straight-line code with which one thread pools a block of outputs."""

import functools
import itertools

from burnish.codegen.pool.spec import Pool
from burnish.codegen.pool.tiling import Tiling
from burnish.codegen.rendering import Lines


def unroll(pool: Pool, tiling: Tiling) -> tuple[list[str], dict[tuple[int, ...], str]]:
    """The lines, and the variable that holds the outputs at each place in the block.

    Windows are combined one axis at a time, so neighbouring outputs share loads and partial results. With vectors,
    the last axis comes last, when there is least to take apart, and each row of the block ends as one tile.
    """
    lines = Lines()
    *outer, last = pool.axes

    def combined(names: list[str]) -> str:
        return functools.reduce(lambda a, b: lines.let(f"combine({a}, {b})"), names)

    @functools.cache
    def partial(shifts: tuple[int, ...], outputs: tuple[int, ...], column: int) -> str:
        """At input `shifts` along the first axes, pooled for `outputs` along the other outer ones."""
        if not outputs:
            return lines.let(f"tap(*corner, {', '.join(map(str, (*shifts, column)))})")
        return combined([partial((*shifts, at), outputs[1:], column) for at in outer[len(shifts)].reads(outputs[0])])

    def element(row: tuple[int, ...], at: int) -> str:
        tile = partial((), row, at // tiling.vector * tiling.vector)
        return tile if tiling.vector == 1 else f"{lines.let(f'columns({tile})')}[{at % tiling.vector}]"

    results: dict[tuple[int, ...], str] = {}
    for row in itertools.product(*map(range, tiling.block[:-1])):
        pooled = [combined([element(row, at) for at in last.reads(output)]) for output in range(tiling.block[-1])]
        if tiling.vector == 1:
            results |= {(*row, output): name for output, name in enumerate(pooled)}
        else:
            results[(*row, 0)] = lines.let(f"tl.reshape({_joined(pooled)}, (JOBS, {len(pooled)}))")
    return lines.text, results


def _joined(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"tl.join({_joined(names[::2])}, {_joined(names[1::2])})"
