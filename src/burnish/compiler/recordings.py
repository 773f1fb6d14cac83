"""CUDA graphs of Burnish's own, for code that Inductor compiled without any."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from burnish.core import cuda_graphs, torch_api
from burnish.core.tensors import TensorSpec, is_static

Compiled = Callable[..., Sequence[Tensor]]

_MOST_CACHES = 16  # with a recording each


def can_record(module: GraphModule) -> bool:
    """What a graph computes on the CPU, a replay would leave out."""
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    examples = [node.meta.get("example_value") for graph in graphs for node in graph.nodes]
    given = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    tensors = [each for each in torch_api.tree_leaves(examples) if isinstance(each, Tensor)]
    return all(map(is_static, given)) and all(each.is_cuda for each in tensors)


class Copies:
    """Of the arguments that have no fixed address. A recording reads these in their place."""

    def __init__(self, args: Sequence[Tensor]) -> None:
        places = (place for place, each in enumerate(args) if not torch_api.has_fixed_address(each))
        with torch.inference_mode(False), torch.no_grad():  # so that they count their changes
            self._copies = {place: TensorSpec.of(args[place]).holding(args[place]) for place in places}
        self._versions = list(map(torch_api.version, self._copies.values()))
        self._flat = {place: _flat(each) for place, each in self._copies.items()}

    def among(self, args: Sequence[Tensor]) -> list[Tensor]:
        return [self._copies.get(place, each) for place, each in enumerate(args)]

    def fill(self, args: Sequence[Tensor]) -> None:
        for place, flat in self._flat.items():
            flat.copy_(args[place].as_strided(flat.shape, (1,)))

    def check(self, args: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """After the recording. Its replays could give the caller neither a changed copy nor a view."""
        is_written = self._versions != list(map(torch_api.version, self._copies.values()))
        if is_written or not addresses(self.among(args)).isdisjoint(addresses(outputs)):
            raise RuntimeError("it changes an input, or returns a view of one")


class StepReplay:
    """For a decoding step, where Inductor's graphs take as long on the host as a small model takes on the card.

    A recording is known by the addresses of the weights and the cache, and is made when they come a second time. Its
    outputs last until the next call, and only one thread may call at a time.
    """

    def __init__(self, compiled: Compiled) -> None:
        self._compiled, self._is_refused = compiled, False
        self._fixed: list[int] | None = None
        self._recordings: dict[object, tuple[Copies, Sequence[Tensor], Callable[[], None]] | None] = {}

    def __call__(self, *args: Tensor) -> Sequence[Tensor]:
        if self._fixed is None:
            self._fixed = _fixed_places(args)
        key = tuple([args[place].data_ptr() for place in self._fixed])
        recording = self._recordings.get(key) or self._meet(key, args)
        if recording is None or cuda_graphs.is_recording(args[0].device):
            return self._compiled(*args)
        copies, outputs, replay = recording
        copies.fill(args)
        replay()
        return outputs

    def _meet(self, key: object, args: Sequence[Tensor]) -> Any:
        if key not in self._recordings:
            if len(self._recordings) == _MOST_CACHES:
                del self._recordings[next(iter(self._recordings))]
            return self._recordings.setdefault(key, None)
        if self._is_refused or self._fixed != _fixed_places(args) or cuda_graphs.is_recording(args[0].device):
            return None
        self._is_refused, copies = True, Copies(args)
        with suppress(RuntimeError), cuda_graphs.recording() as record:
            outputs, replay = record(lambda: self._compiled(*copies.among(args)))
            copies.check(args, outputs)
            self._recordings[key], self._is_refused = (copies, outputs, replay), False
        return self._recordings[key]


def addresses(tensors: Sequence[Tensor]) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in tensors if each.numel()}


def _fixed_places(args: Sequence[Tensor]) -> list[int]:
    return [place for place, each in enumerate(args) if torch_api.has_fixed_address(each)]


def _flat(tensor: Tensor) -> Tensor:
    """From its first element to its last, so that even a broadcast one can be written."""
    return tensor.as_strided((TensorSpec.of(tensor).span,), (1,))
