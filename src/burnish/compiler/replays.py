"""What a call of a CUDA graph owes its caller, whose memory all graphs of the process share."""

import threading
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from burnish.core import inductor_api, torch_api
from burnish.core.cuda_graphs import keeping_garbage
from burnish.core.tensors import TensorSpec, is_static

_turn = threading.RLock()
_last_streams: dict[int, torch.cuda.Stream] = {}


class Replay:
    """Calls a compiled graph, one thread and one stream at a time, and copies the outputs that the next overwrites."""

    def __init__(self, module: GraphModule) -> None:
        def storage(node: Any) -> object:
            fake = _example(node)
            return fake.untyped_storage() if fake is not None and fake.layout == torch.strided else None

        given = [None, *map(storage, module.graph.find_nodes(op="placeholder"))]
        outputs = torch_api.tree_leaves(module.graph.output_node().args)
        # Views of inputs must stay views.
        self._is_owned = [not any(storage(output) is each for each in given) for output in outputs]
        fakes = (fake for node in module.graph.nodes if (fake := _example(node)) is not None)
        self._device = next((fake.device for fake in fakes if fake.is_cuda), None)
        self._thread = threading.local()
        self._thread.has_handles = True  # the first call, which records nothing, makes this thread's

    @property
    def owns_all_outputs(self) -> bool:
        return bool(self._is_owned) and all(self._is_owned)

    def __call__(self, graph: Callable[..., Any], args: Sequence[Any]) -> Any:
        with _turn, keeping_garbage:  # Inductor may record in any call
            inductor_api.join_cuda_graph_trees()
            if self._device is not None:
                if not hasattr(self._thread, "has_handles"):
                    _make_library_handles(self._device)
                    self._thread.has_handles = True
                stream = torch.cuda.current_stream(self._device)
                if (last := _last_streams.get(self._device.index, stream)) != stream:
                    stream.wait_stream(last)
                _last_streams[self._device.index] = stream
            outputs = graph(*args)
            pairs = zip(outputs, self._is_owned, strict=True) if self._is_owned else ()
            return [each.clone() if is_owned else each for each, is_owned in pairs] or outputs


def bytes_to_copy(args: Sequence[Any], outputs: Sequence[Any], given: Container[int]) -> int:
    """At least, if this call of a graph were a replay. `given` has the ids of the model's inputs."""
    inputs, results = ([each for each in some if is_static(each) and each.is_cuda] for some in (args, outputs))
    places = {each.untyped_storage().data_ptr() for each in inputs}
    copied = [each for each in inputs if id(each) in given and not torch_api.has_fixed_address(each)]
    copied += [each for each in results if each.untyped_storage().data_ptr() not in places]
    return sum(TensorSpec.of(each).nbytes for each in copied)


def _make_library_handles(device: torch.device) -> None:
    """Each thread has its own for cuBLAS and cuDNN, and cannot make them while it records a graph."""
    one = torch.ones(2, 2, device=device)
    torch.nn.functional.batch_norm((one @ one)[None], None, None, one[0], one[0], training=True)


def _example(node: Any) -> torch.Tensor | None:
    fake = node.meta.get("example_value") if isinstance(node, Node) else None
    return fake if isinstance(fake, torch.Tensor) else None
