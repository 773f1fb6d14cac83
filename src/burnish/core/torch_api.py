"""PyTorch's private API, but for `torch_sizes`. Dynamo and Inductor take seconds to import, so they load on use."""

import copy
import functools
import importlib
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar, cast
from unittest import mock

import torch
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import burnish.core.recurrent_ops  # noqa: F401  (a region's source may name these ops, in any process that loads it)

Function = TypeVar("Function", bound=Callable[..., Any])
Condition = Callable[[], AbstractContextManager[Any]]

__all__ = ["OpOverload", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]

GROUPED_PRODUCT = torch.ops.aten._grouped_mm.default
INTEGER_PRODUCT = torch._int_mm

_RECOMPILE_LIMIT = 4096
_HALF = "burnish_half"
_trees: dict[str, Any] = {}


class Interceptor(TorchDispatchMode):
    """Sees every op of eager code. A higher-order op, such as `torch.cond`, is seen as one op without a schema."""

    supports_higher_order_operators = True

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.intercept(op, args, kwargs or {})


def schema_arguments(op: Any) -> list[Any]:
    return list(op._schema.arguments) if isinstance(op, OpOverload) else []


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors that a call changes. Batch norm's schemas do not own up to the running statistics."""
    schema = schema_arguments(op)
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | dict(kwargs)
    names = [
        argument.name
        for argument in schema
        if (argument.alias_info and argument.alias_info.is_write)
        or (argument.name.startswith("running_") and given.get("training", True))
    ]
    return [leaf for name in names for leaf in tree_leaves(given.get(name)) if isinstance(leaf, torch.Tensor)]


def vjp_inside_op(function: Callable[..., Any], inputs: Sequence[torch.Tensor], grads: Any) -> Any:
    """`torch.func.vjp` in an op's body, where a dispatch mode that passed the op on has turned its keys off."""
    needed = "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode", "FuncTorchGradWrapper", "ZeroTensor"
    with ExitStack() as stack:
        for key in needed:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(torch._C._dispatch_key_parse(key), False))
        return torch.func.vjp(function, *inputs)[1](grads)


def is_unobserved() -> bool:
    """Whether an op called now would meet no tracer, transform, mode or profiler."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd._profiler_enabled()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_any_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values, as that of a sparse, batched or lazily negated tensor does not."""
    has_memory = torch._C._has_storage(tensor) and (tensor.is_cuda or tensor.is_cpu)
    return has_memory and not (tensor.is_neg() or tensor.is_nested or torch._is_functional_tensor(tensor))


def spin(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def stream_handle(device: int) -> int:
    """Of the current stream. The public way takes longer than the launch that it is for."""
    handle: int = torch._C._cuda_getCurrentRawStream(device)
    return handle


def convolution_without_cudnn(*args: Any) -> torch.Tensor:
    """It takes the arguments of `aten.convolution`, and changes no setting that another thread would see."""
    return torch._convolution(*args, False, False, False, False)  # type: ignore[call-overload,no-any-return]


def scaled_product(
    a: torch.Tensor, b: torch.Tensor, a_scale: torch.Tensor, b_scale: torch.Tensor, dtype: torch.dtype,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    """Of 8-bit matrices: `a` by rows and `b` by columns."""
    return torch._scaled_mm(a, b, a_scale, b_scale, bias, out_dtype=dtype)


def import_compiler(has_gpu: bool) -> None:
    """The first op under an `Interceptor` imports Dynamo, which takes seconds. Forks inherit the result.

    Inductor counts the GPUs on import. That would start the driver, which no fork could then use.
    """
    with mock.patch.object(torch._C, "_cuda_getDeviceCount", lambda: int(has_gpu), create=True):
        importlib.import_module("torch._dynamo")
        importlib.import_module("torch._inductor.compile_fx")
    importlib.import_module("torch._inductor.codecache").torch_key()  # a hash of PyTorch's own files


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, which would import Dynamo along with the module that uses it."""
    return cast(Function, torch._disable_dynamo(function))


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, likewise."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def compile_on(threads: int) -> None:
    """Inductor reads its environment only on import, which a fork has behind it."""
    from torch._inductor import config

    config.compile_threads = threads


def has_fixed_address(tensor: torch.Tensor) -> bool:
    """Whether CUDA graphs read it where it lies."""
    return isinstance(tensor, torch.nn.Parameter) or getattr(tensor, "_dynamo_static_input_type", None) is not None


def has_running_statistics(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._NormBase)


def count_flops(op: Any, args: Any, kwargs: Mapping[str, Any], result: Any) -> int:
    """Of a product, convolution or attention. Other ops count as none."""
    from torch.utils.flop_counter import flop_registry

    formula = flop_registry.get(getattr(op, "_overloadpacket", None))
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def multiplies(op: Any) -> bool:
    """Whether it is a product, convolution or attention."""
    from torch.utils.flop_counter import flop_registry

    return getattr(op, "_overloadpacket", None) in flop_registry


def model_from_config(kind: Any, config: Any, dtype: torch.dtype) -> torch.nn.Module:
    """A model of transformers, drawn in `dtype` from the start. Only its Auto classes offer that in public."""
    model: torch.nn.Module = kind._from_config(config, dtype=dtype)
    return model


def fake_mode(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """The mode in which ops on a graph's fake values run."""
    mode: AbstractContextManager[Any] = tensor.fake_mode  # type: ignore[attr-defined]
    return mode


def real_tensors() -> AbstractContextManager[Any]:
    """Ops compute real values in it, also while a graph is being compiled on fake tensors."""
    return _disable_current_modes()


def read_scalar(tensor: torch.Tensor) -> Any:
    """The number in a graph's constant."""
    with real_tensors():
        return tensor.item()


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
    compiled: Any = compile_fx(module, list(inputs), config_patches=options)
    return compiled  # type: ignore[no-any-return]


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


def compile_within(
    function: Callable[..., Any], backend: Callable[..., Any], *conditions: Condition
) -> Callable[..., Any]:
    """`torch.compile` at static shapes, with each condition in force while a frame of this function is compiled.

    That is under Dynamo's lock, so other compilations and later calls see nothing of them. Static shapes are one more:
    `dynamic=False` changes a global setting around every call, and calls that overlap in threads leave it changed.
    """
    from torch._dynamo import config, optimize

    context: Any = optimize(backend)
    if not hasattr(context, "callback"):  # the environment has turned Dynamo off
        return function
    convert = context.callback._torchdynamo_orig_backend

    @functools.wraps(convert)
    def convert_within(*args: Any, **kwargs: Any) -> Any:
        with config.patch(automatic_dynamic_shapes=False, assume_static_by_default=True), ExitStack() as stack:
            for condition in conditions:
                stack.enter_context(condition())
            return convert(*args, **kwargs)

    vars(convert_within)["_clone_with_backend"] = convert._clone_with_backend  # for DistributedDataParallel
    context.callback._torchdynamo_orig_backend = convert_within
    compiled: Callable[..., Any] = context(function)
    return compiled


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


@contextmanager
def tracing_hooks(
    substitute: Callable[[Any, Sequence[Any], dict[str, Any]], tuple[Any, Sequence[Any]]], watch: Callable[[Node], None]
) -> Iterator[None]:
    """A condition: Dynamo enters recurrent modules, and shows what it records.

    `substitute` maps a call's target, arguments and keywords to the target and arguments to record. It comes before
    the call runs on fake tensors, where a recurrent layer would take every step. `watch` sees each new node, and what
    it raises ends the tracing and reaches the caller.
    """
    from torch._dynamo import config
    from torch._dynamo.output_graph import SubgraphTracer

    create = SubgraphTracer.create_proxy

    def create_hooked(tracer: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **named: Any) -> Any:
        target, args = substitute(target, args, kwargs)
        proxy = create(tracer, kind, target, args, kwargs, *rest, **named)
        try:
            watch(proxy.node)
        except Exception as error:
            raise _Abandoned(error) from None
        return proxy

    try:
        with config.patch(allow_rnn=True), mock.patch.object(SubgraphTracer, "create_proxy", create_hooked):
            yield
    except _Abandoned as abandoned:
        raise abandoned.args[0] from None


class _Abandoned(BaseException):
    """Leaves Dynamo as an interrupt does. It would wrap an ordinary exception, or skip the frame for good."""


def break_graph(reason: str) -> NoReturn:
    """While Dynamo traces: end the graph here, and run the call at hand eagerly."""
    from torch._dynamo.exc import Unsupported

    raise Unsupported(reason)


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


def once_no_thread_traces(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call compiled code. Dynamo refuses to start it while any thread traces, as one does that compiles."""
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        has_started = len(traceback.extract_tb(error.__traceback__)) > 3  # this frame, a wrapper's and Dynamo's
        if has_started or "using FX to symbolically trace" not in str(error):
            raise
    from torch._dynamo.convert_frame import compile_lock

    with compile_lock:
        return function(*args, **kwargs)


def join_cuda_graph_trees() -> None:
    """Inductor keeps its CUDA graphs' managers for the thread that first imported it, and fails in any other."""
    local = vars(importlib.import_module("torch._inductor.cudagraph_trees").local)
    if "tree_manager_containers" not in local:
        local.update(_trees or {"tree_manager_containers": {}, "tree_manager_locks": defaultdict(threading.Lock)})
    if not _trees:
        _trees.update(local)


def roomy_recompile_limits() -> AbstractContextManager[Any]:
    """Dynamo counts the compilations of a function across all backends, and past its limit silently runs it eagerly."""
    from torch._dynamo import config

    patch: AbstractContextManager[Any] = config.patch(
        recompile_limit=max(config.recompile_limit, _RECOMPILE_LIMIT),
        accumulated_recompile_limit=max(config.accumulated_recompile_limit, _RECOMPILE_LIMIT),
    )
    return patch


@contextmanager
def graph_breaks() -> Iterator[list[str]]:
    """On exit, the list holds the first line of the reason for each kind of graph break met inside."""
    from torch._dynamo.utils import counters

    before, reasons = counters["graph_break"].copy(), list[str]()
    yield reasons
    reasons += [reason.strip().partition("\n")[0] for reason in counters["graph_break"] - before]


def break_after(module: GraphModule) -> str | None:
    """Where and why Dynamo ended this graph early."""
    cause: Any = getattr(module, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break:
        return None
    reason = str(cause.reason).strip().partition("\n")[0]
    return f"{reason} ({cause.user_stack[-1].filename}:{cause.user_stack[-1].lineno})" if cause.user_stack else reason
