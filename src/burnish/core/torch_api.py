"""PyTorch's private API for tensors, ops and dispatch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import burnish.core.recurrent_ops  # noqa: F401  (a region's source may name these ops, in any process that loads it)

__all__ = ["OpOverload", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]

GROUPED_PRODUCT = torch.ops.aten._grouped_mm.default
INTEGER_PRODUCT = torch._int_mm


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


def has_fixed_address(tensor: torch.Tensor) -> bool:
    """Whether CUDA graphs read it where it lies."""
    return isinstance(tensor, torch.nn.Parameter) or getattr(tensor, "_dynamo_static_input_type", None) is not None


def version(tensor: torch.Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version


def users_of(storage: torch.UntypedStorage) -> int:
    """It grows by one with each tensor that lies there."""
    return torch._C._storage_Use_Count(storage._cdata)


def has_saved_tensor_hooks() -> bool:
    """As inside a checkpoint, or where activations are offloaded."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def drop_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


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
