"""Pickles whatever a user may pass, for a process that has not run the user's script."""

import importlib.util
import inspect
import io
import linecache
import sys
import sysconfig
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import triton

_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))


def dumps(item: object) -> bytes:
    """Code that another process can import goes by name. The rest goes by value."""
    local = [module for module in list(sys.modules.values()) if _is_local(module) and not _is_extension(module)]
    local = [module for module in local if module.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in local:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(buffer := io.BytesIO()).dump(item)
    finally:
        for module in {module.__name__: module for module in local}.values():
            cloudpickle.unregister_pickle_by_value(module)
    return buffer.getvalue()


def _is_local(module: object) -> bool:
    """Whether a module came from a file that an import of its name would not find."""
    fields = vars(module) if type(module) is types.ModuleType else {}
    file, name = fields.get("__file__"), fields.get("__name__", "")
    if not isinstance(file, str) or file.startswith(_INSTALLED) or not Path(file).is_absolute():
        return False
    if not _is_extension(module) and sys.modules.get(name) is not module:
        return False
    top = name.partition(".")[0]
    specs = (finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return next(filter(None, specs), None) is None


def _is_extension(module: object) -> bool:
    return str(vars(module).get("__file__")).endswith(".so")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, triton.KernelInterface):
            return _reduce_kernel(item)
        if _is_local(item) and _is_extension(item):
            return _load_extension, (item.__name__, item.__file__)
        if isinstance(item, types.FunctionType) and (inner := vars(item).get("_torchdynamo_orig_callable")):
            return _compile, (inner,)
        return super().reducer_override(item)


def _reduce_kernel(kernel: Any) -> Any:
    """Triton's kernels hold locks and loaded binaries, so they are decorated anew. That needs their source text."""
    if isinstance(kernel, triton.runtime.Autotuner):
        hooks = {"reset_to_zero": kernel.reset_to_zero, "restore_value": kernel.restore_value}
        hooks["prune_configs_by"] = {"early_config_prune": kernel.early_config_prune}
        return _autotune, (kernel.fn, kernel.configs, kernel.keys, hooks)
    if isinstance(kernel, triton.runtime.Heuristics):
        return triton.runtime.Heuristics, (kernel.fn, kernel.arg_names, kernel.values)
    is_gluon = getattr(kernel, "is_gluon", lambda: False)()
    return _jit, (kernel.fn, inspect.findsource(kernel.fn)[0], is_gluon)


def _autotune(kernel: Any, configs: list[Any], keys: list[str], hooks: dict[str, Any]) -> Any:
    return triton.autotune(configs, keys, **hooks)(kernel)


def _jit(function: types.FunctionType, lines: list[str], is_gluon: bool) -> Any:
    file = function.__code__.co_filename
    linecache.cache[file] = (0, None, lines, file)  # a notebook's cell is in no file
    return importlib.import_module("triton.experimental.gluon" if is_gluon else "triton").jit(function)


def _compile(function: Callable[..., Any]) -> Any:
    import torch

    return torch.compile(function)


def _load_extension(name: str, file: str) -> types.ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
