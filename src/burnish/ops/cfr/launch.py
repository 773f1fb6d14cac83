"""An iteration as launches, which are recorded once as a CUDA graph."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from burnish.codegen.nvrtc import Argument
from burnish.codegen.sizes import cdiv
from burnish.core.cuda_graphs import keeping_garbage
from burnish.ops.cfr.arrays import Seat, Tree
from burnish.ops.cuda_source import CudaSource

_THREADS = 256  # the passes wait on gathers, and small blocks spread even a small level over many processors

_SOURCE = CudaSource.read(__package__, "passes.cu")


class Launches:
    """Has the interface of `Reference`. The kernels count the rows of the schedule, so no argument ever changes."""

    def __init__(self, tree: Tree, schedule: Tensor) -> None:
        self._tree, self._schedule = tree, schedule
        self._row = torch.zeros(1, dtype=torch.int64, device=schedule.device)
        self._stages = _stages(tree.level_starts.diff().tolist())
        for seat in tree.seats:
            self._reach(seat, None)

    def iterate(self, row: int) -> None:
        """Rows must come in order, from zero."""
        if row == 0:
            self._row.zero_()
        self._run()

    def _run(self) -> None:
        tree = self._tree
        layout = tree.probabilities, tree.level_starts, tree.branches, tree.child_starts, tree.choices
        for player, seat in enumerate(tree.seats):
            values, policy, slots = tree.values[player], tree.probabilities[seat.first_slot :], len(seat.regrets)
            for threads, deepest, highest in self._stages:
                self._launch("cfr_evaluate", threads, values, *layout, deepest, highest)
            self._launch(
                "cfr_accumulate", slots, seat.regrets, seat.averages, policy, values, tree.reaches,
                seat.slot_infosets, seat.slot_starts, seat.history_starts, seat.states, seat.first_children,
                seat.chances, seat.sequences, self._schedule, self._row, player, slots, len(seat.states),
            )  # fmt: skip
            self._launch("cfr_match", slots, policy, seat.regrets, seat.slot_infosets, seat.slot_starts, slots)
            self._reach(seat, self._row if seat is tree.seats[-1] else None)

    def _reach(self, seat: Seat, row: Tensor | None) -> None:
        reaches, (longest, count) = self._tree.reaches[seat.first_sequence :], seat.actions.shape
        self._launch("cfr_reach", count, reaches, self._tree.probabilities, seat.actions, row, longest, count)

    def _launch(self, name: str, threads: int, *args: Argument) -> None:
        if threads:
            players = len(self._tree.seats)
            _SOURCE.launch(name, cdiv(threads, _THREADS), _THREADS, *args, PLAYERS=players, THREADS=_THREADS)


class Replayed(Launches):
    """The first iteration is launched from Python, which loads the kernels. Each later one is a single launch."""

    _graph: torch.cuda.CUDAGraph | None = None

    def _run(self) -> None:
        if self._graph is not None:
            self._graph.replay()
            return
        super()._run()
        with keeping_garbage, torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
            super()._run()
        self._graph = graph

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other addresses, and records a graph of its own."""
        return vars(self) | {"_graph": None}


def _stages(sizes: list[int]) -> list[tuple[int, int, int]]:
    """The threads, deepest level and highest level of each launch, from the leaves up.

    Neighbouring levels that fit one block share a launch, since a barrier costs far less.
    """
    stages = []
    for is_small, group in groupby(reversed(range(len(sizes))), key=lambda level: sizes[level] <= _THREADS):
        levels = list(group)
        stages += [(_THREADS, levels[0], levels[-1])] if is_small else [(sizes[each], each, each) for each in levels]
    return stages
