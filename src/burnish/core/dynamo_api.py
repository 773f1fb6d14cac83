"""Dynamo's private API. It takes seconds to import, so it loads on use."""

import functools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NoReturn, TypeVar, cast
from unittest import mock

import torch
from torch.fx import GraphModule, Node

Function = TypeVar("Function", bound=Callable[..., Any])
Condition = Callable[[], AbstractContextManager[Any]]
_RECOMPILE_LIMIT = 4096


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, which would import Dynamo along with the module that uses it."""
    return cast(Function, torch._disable_dynamo(function))


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, likewise."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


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
