"""`torch.compile(model, backend="burnish")`. PyTorch finds it by entry point."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from burnish.compiler.optimize import optimize
from burnish.compiler.recurrences import LoopWatch, UnrolledLoopError
from burnish.compiler.runtime import runtime_of
from burnish.core import inductor_api
from burnish.core.errors import BurnishError
from burnish.core.progress import Progress

_OPTIONS = ("budget", "baseline", "precision", "progress")


def backend(
    module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Each graph is optimized on its first call, as a model of its own. `options` are keywords of `optimize`."""
    options = dict(options or {})
    if unknown := [*(name for name in options if name not in _OPTIONS), *["mode"] * (mode not in (None, "default"))]:
        raise BurnishError(f"The burnish backend has no option {unknown[0]!r}. It takes {', '.join(_OPTIONS)}.")
    try:
        watch = LoopWatch()
        for node in module.graph.nodes:
            watch(node)
    except UnrolledLoopError as loop:
        warnings.warn(f"This graph runs eagerly, since {loop}.", stacklevel=1)
        return module.forward
    if any(getattr(node.meta.get("example_value"), "requires_grad", False) for node in _outputs(module)):
        warnings.warn(
            "This graph needs gradients, so Inductor compiles it. For inference use torch.no_grad().", stacklevel=1
        )
        return inductor_api.compile_graph(module, inputs)

    optimized: list[Callable[..., Any]] = []
    graph = inductor_api.copy_module(module)

    def run(*args: Any) -> Any:
        if not optimized:
            optimized.append(optimize(lambda *tensors: graph(*tensors), args, **options))
            Progress(options.get("progress", True))(runtime_of(optimized[0], "backend").recipe.summary.headline)
        with torch.no_grad():
            return optimized[0](*args)

    return run


def _outputs(module: GraphModule) -> list[torch.fx.Node]:
    return module.graph.output_node().all_input_nodes
