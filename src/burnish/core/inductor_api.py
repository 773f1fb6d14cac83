"""The private API of Inductor and AOTAutograd. They take seconds to import, so they load on use."""

import copy
import functools
import importlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.fx import Graph, GraphModule, Node

from burnish.core.dynamo_api import Condition
from burnish.core.torch_api import fake_mode

_HALF = "burnish_half"
_trees: dict[str, Any] = {}


def import_compiler(has_gpu: bool) -> None:
    """The first op under an `Interceptor` imports Dynamo, which takes seconds. Forks inherit the result.

    Inductor counts the GPUs on import. That would start the driver, which no fork could then use.
    """
    with mock.patch.object(torch._C, "_cuda_getDeviceCount", lambda: int(has_gpu), create=True):
        importlib.import_module("torch._dynamo")
        importlib.import_module("torch._inductor.compile_fx")
    importlib.import_module("torch._inductor.codecache").torch_key()  # a hash of PyTorch's own files


def compile_on(threads: int) -> None:
    """Inductor reads its environment only on import, which a fork has behind it."""
    from torch._inductor import config

    config.compile_threads = threads


def trace(function: Callable[..., Any], fakes: Sequence[torch.Tensor]) -> Graph:
    """The graph of a function over fake tensors, in the ops that Inductor's graphs have."""
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    importlib.import_module("torch._inductor.lowering")  # the decomposition of max pooling assumes that it is loaded
    with fake_mode(fakes[0]):
        graph: Graph = make_fx(lambda *inputs: function(*inputs), select_decomp_table())(*fakes).graph
    graph.eliminate_dead_code()
    return graph


def add_functional_call(graph: Graph, op: Any, operands: Mapping[str, Node], changed: Sequence[int]) -> Node:
    """A call of an op that changes the operands at `changed`. It gives the op's results, and then their new values."""
    from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2

    names = [list(operands)[index] for index in changed]
    kwargs: dict[str, Any] = {name: _stored_once(node) for name, node in operands.items() if name not in names}
    kwargs |= {f"_{name}_base_index": index for index, name in enumerate(names)}
    kwargs["_all_bases"] = [operands[name] for name in names]
    call = graph.call_function(auto_functionalized_v2, (op,), kwargs)
    fakes: Any = torch.fx.map_arg(kwargs, lambda node: node.meta["val"])
    with fake_mode(fakes["_all_bases"][0]):
        call.meta["val"] = auto_functionalized_v2(op, **fakes)
    call.meta["eager_input_vals"] = ((op,), dict(fakes))
    return call


def _stored_once(node: Node) -> Node:
    """Inductor would compute cheap pointwise work into a new tensor for each custom op that reads it."""
    from torch._inductor.inductor_prims import force_stride_order

    is_cheap = torch.Tag.pointwise in getattr(node.target, "tags", ()) or "convert_element_type" in str(node.target)
    if not is_cheap or len(node.users) < 2:
        return node
    if (stored := next((user for user in node.users if user.target is force_stride_order), None)) is None:
        with node.graph.inserting_after(node):
            stored = node.graph.call_function(force_stride_order, (node, node.meta["val"].stride()))
        stored.meta["val"] = node.meta["val"]
    return stored


def compile_function(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """Inductor's code for a function of tensors, without Dynamo. Nothing runs yet."""
    from torch._inductor.compile_fx import compile_fx
    from torch.fx.experimental.proxy_tensor import make_fx

    module = make_fx(lambda *args: function(*args), tracing_mode="fake")(*inputs)
    with torch.no_grad():
        compiled: Any = compile_fx(module, list(inputs), config_patches={"compile_threads": 1})
    return compiled  # type: ignore[no-any-return]


def generated_source(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> str:
    """The text of what `compile_function` makes."""
    from torch._inductor.graph import GraphLowering

    texts: list[str] = []
    with mock.patch.object(GraphLowering, "save_output_code", texts.append):
        compile_function(function, inputs)
    return "\n".join(dict.fromkeys(texts))


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    edit: Callable[[Graph], object] | None = None,
    edit_key: str | None = None,
    cuda_graphs: bool = False,
    eager_random: bool = False,
    max_autotune: bool = False,
) -> Callable[..., Any]:
    """What `torch.compile` makes of a Dynamo graph, with `edit` applied to its ATen graph before Inductor's passes.

    A graph with a backward is edited whole, before and after those passes, and then half by half. Inductor's caches
    know an edit by `edit_key` alone, and skip it on a hit.
    """
    from torch._inductor.compile_fx import compile_fx

    options: dict[str, Any] = _editing(edit, edit_key) if edit else {}
    options |= {"triton.cudagraphs": True} if cuda_graphs else {}
    options |= {"fallback_random": True} if eager_random else {}
    options |= {"max_autotune": True, "coordinate_descent_tuning": True} if max_autotune else {}
    _describe_ops_briefly()
    compiled: Any = compile_fx(module, list(inputs), config_patches=options)
    return compiled  # type: ignore[no-any-return]


@functools.cache
def _describe_ops_briefly() -> None:
    """When Inductor first meets a custom op, it prints all that leads to the operands, for a log that is off.

    That text doubles with every residual connection, so an op deep in a model would never be lowered. The change is
    for good, since a backward is compiled later, and it touches only Burnish's ops.
    """
    from torch._inductor.exc import OperatorIssue

    in_full = OperatorIssue.operator_str

    def describe(target: Any, args: Any, kwargs: Any) -> str:
        return str(target) if getattr(target, "namespace", "") == "burnish" else in_full(target, args, kwargs)

    OperatorIssue.operator_str = staticmethod(describe)  # type: ignore[method-assign]


def lower_only(
    module: GraphModule,
    inputs: Sequence[Any],
    on_run: Callable[[GraphModule, list[Any]], object],
    edit_joint: Callable[[Graph], object] = lambda graph: None,
) -> Callable[..., Any]:
    """Like `compile_graph`, but generates no code. Each run reports the graph an edit would see, and its inputs."""
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx

    seen: list[GraphModule] = []  # the bodies of higher-order ops, and last the graph itself or its two halves

    def interpret(*_: Any, is_backward: bool = False, **__: Any) -> Callable[[list[Any]], Any]:
        graph = seen[-2 if is_half(seen[-1].graph) and not is_backward else -1]

        def run(arguments: list[Any]) -> Any:
            on_run(graph, list(arguments))
            return graph(*arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def edit(graph: Graph) -> None:
        if is_joint(graph):
            edit_joint(graph)
        else:
            seen.append(copy_module(graph.owning_module))

    options = _editing(edit, None)
    with config.patch(enable_autograd_cache=False):  # that cache does not know about `inner_compile`
        compiled: Any = compile_fx(module, list(inputs), inner_compile=interpret, config_patches=options)  # type: ignore[arg-type]
    return compiled  # type: ignore[no-any-return]


@contextmanager
def timing_within(turn: Condition, pause: Condition) -> Iterator[None]:
    """Inside, Inductor takes a turn whenever it times something: one for all the choices of an op.

    A kernel's first launch searches its settings, and that mostly compiles. Each compilation is in a pause.
    """
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    def within(condition: Condition, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with condition():
                return function(*args, **kwargs)

        return call

    steps = [
        (AlgorithmSelectorCache, "autotune", turn),
        (benchmarker, "benchmark_gpu", turn),
        (benchmarker, "benchmark_cpu", turn),
        (CachingAutotuner, "_precompile_config", pause),
    ]
    with ExitStack() as stack:
        for owner, name, condition in steps:
            stack.enter_context(mock.patch.object(owner, name, within(condition, getattr(owner, name))))
        yield


def freezing() -> AbstractContextManager[Any]:
    """A condition: weights are constants, which Inductor folds and repacks."""
    from torch._inductor import config

    patch: AbstractContextManager[Any] = config.patch(freezing=True)
    return patch


def prefers_channels_last(graph: Graph) -> bool:
    """Inductor's own verdict on a graph's convolutions. It is against where grouped ones do most of the work."""
    from torch._inductor.graph import GraphLowering

    return bool(GraphLowering.decide_layout_opt(SimpleNamespace(graph=graph), is_inference=True))  # type: ignore[arg-type]


def copy_module(module: Any) -> GraphModule:
    """A graph that can be edited. It shares constants and fake values with the original."""
    return GraphModule(module, copy.deepcopy(module.graph))


def is_half(graph: Graph) -> bool:
    """Whether it is the forward or the backward of a graph that has both."""
    return _HALF in graph.output_node().meta


def tangents_of(graph: Graph) -> list[Node]:
    """The gradients that come into a backward."""
    return [node for node in graph.find_nodes(op="placeholder") if "tangents" in node.name]


def is_joint(graph: Graph) -> bool:
    """Whether it holds a forward and its backward, which are yet to be split."""
    return bool(tangents_of(graph)) and not is_half(graph)


def left_by_patterns(graph: Graph) -> set[str]:
    """The names of the nodes that Inductor's patterns would leave in a joint graph. Some of them fuse attention."""
    from torch._inductor import config
    from torch._inductor.fx_passes.joint_graph import joint_graph_passes

    module = copy_module(graph.owning_module)
    names = {copied: node.name for node, copied in zip(graph.nodes, module.graph.nodes, strict=True)}
    device = tangents_of(graph)[0].meta["val"].device
    with config.patch(joint_custom_pre_pass=None, joint_custom_post_pass=None, shape_padding=False):
        joint_graph_passes(module, device)
    return {names[node] for node in module.graph.nodes if node in names}


def _editing(edit: Callable[[Graph], object], key: str | None) -> dict[str, Any]:
    """Inductor's options for an edit."""
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn

    split = config.custom_partitioner_fn or min_cut_rematerialization_partition

    class Keyed:
        def uuid(self) -> str | None:
            return key

        def __reduce__(self) -> Any:
            return str, (key,)  # the caches pickle the options to hash them

    class EditWhole(Keyed, CustomGraphPass):
        def __call__(self, graph: Graph) -> None:
            edit(graph)

    class EditHalves(Keyed, CustomPartitionerFn):
        def __call__(self, *args: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
            if is_joint(args[0].graph):
                edit(args[0].graph)
                args[0].recompile()
            halves: tuple[GraphModule, GraphModule] = split(*args, **kwargs)
            for half in halves:
                half.graph.output_node().meta[_HALF] = True
                edit(half.graph)
                half.recompile()
            return halves

    options: dict[str, Any] = {"joint_custom_pre_pass": EditWhole()}
    return options | {"custom_partitioner_fn": EditHalves()} if torch.is_grad_enabled() else options


def join_cuda_graph_trees() -> None:
    """Inductor keeps its CUDA graphs' managers for the thread that first imported it, and fails in any other."""
    local = vars(importlib.import_module("torch._inductor.cudagraph_trees").local)
    if "tree_manager_containers" not in local:
        local.update(_trees or {"tree_manager_containers": {}, "tree_manager_locks": defaultdict(threading.Lock)})
    if not _trees:
        _trees.update(local)
