"""Runs a user's Python file as a module. The files that it imports from its folder get names private to that folder.

So two folders may each have a `utils.py`, and `inspect`, dataclasses and Dynamo still find every module by its name.
"""

import builtins
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from burnish.core.source import digest

KERNEL_LIBRARIES = ("cuda", "cudnn", "cupy", "cutlass", "flash_attn", "flashinfer", "helion", "tilelang", "tvm_ffi")
NEVER_NEIGHBOURS = sys.stdlib_module_names | {"burnish", "numpy", "torch", "triton", *KERNEL_LIBRARIES}
"""A solution may well be named `triton.py`, and still mean the library when it imports `triton`."""


def run(
    path: Path, root: Path | None = None, provided: Mapping[str, Path] | None = None, after: ModuleType | None = None
) -> ModuleType:
    """The module of a file, run once a process while its text is the same. Its exceptions come through.

    `import name` finds the file `provided[name]` first, then what is beside the file or in `root`, then the rest.
    The module starts with the names of `after`, as if its text followed that one's.
    """
    path = path.resolve()
    root = (root or path.parent).resolve()
    given = _Scope.of((), provided, None) if provided else None
    if given and (known := next((name for name, file in given.files.items() if file == path), None)):
        return importlib.import_module(f"{given.package}.{known}")
    scope = _Scope.of(tuple(dict.fromkeys([str(root), str(path.parent)])), {}, given)
    parent = ".".join([scope.package, *path.parent.relative_to(root).parts])
    name = f"{parent}.file_{digest(path, path.read_bytes(), after and after.__name__)}"
    if name not in sys.modules:
        module = sys.modules[name] = importlib.util.module_from_spec(spec := scope.spec(name, path))
        if after:
            vars(module).update({key: item for key, item in vars(after).items() if not key.startswith("__")})
        try:
            _Loader(name, str(path), scope).exec_module(module)
        except BaseException:
            del sys.modules[spec.name]
            raise
    return sys.modules[name]


class _Scope:
    """A package that holds some folders' modules, and the `__import__` that looks there first."""

    def __init__(self, package: str, folders: Sequence[str], files: Mapping[str, Path], outer: "_Scope | None") -> None:
        self.package, self.files, self._folders, self._outer = package, files, list(folders), outer
        self.builtins = vars(builtins) | {"__import__": self._import}

    @classmethod
    def of(cls, folders: Sequence[str], files: Mapping[str, Path], outer: "_Scope | None") -> "_Scope":
        files = {name: file.resolve() for name, file in files.items()}
        package = f"burnish_user_{digest(folders, files, outer and outer.package)}"
        if package not in sys.modules:
            spec = ModuleSpec(package, None, is_package=True, loader_state=cls(package, folders, files, outer))
            spec.submodule_search_locations = list(folders)
            sys.modules[package] = importlib.util.module_from_spec(spec)
            sys.meta_path.insert(0, spec.loader_state)
            sys.path += [folder for folder in folders if folder not in sys.path]  # for `importlib.import_module`
        return sys.modules[package].__spec__.loader_state  # type: ignore[no-any-return, union-attr]

    def spec(self, name: str, path: Path) -> ModuleSpec:
        spec = importlib.util.spec_from_file_location(name, path, loader=_Loader(name, str(path), self))
        assert spec is not None
        return spec

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != self.package:
            return None
        if rest in self.files:
            return self.spec(name, self.files[rest])
        spec = PathFinder.find_spec(name, path)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self)
        return spec

    def _owner(self, top: str) -> str | None:
        if self._outer and (package := self._outer._owner(top)):
            return package
        if top in self.files:
            return self.package
        if top in NEVER_NEIGHBOURS or (spec := PathFinder.find_spec(top, self._folders)) is None:
            return None
        return self.package if spec.origin or not _installed(top) else None  # a bare folder comes last, as in Python

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = name.partition(".")[0]
        if level or (package := self._owner(top)) is None:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{package}.{top}"]


def _installed(top: str) -> bool:
    elsewhere = [folder for folder in sys.path if Path(folder).name in ("site-packages", "dist-packages")]
    return PathFinder.find_spec(top, elsewhere) is not None


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, scope: _Scope) -> None:
        super().__init__(name, path)
        self._scope = scope

    def get_code(self, fullname: str) -> CodeType:
        """Never from bytecode, which can miss an edit and would litter the user's folder."""
        return compile(Path(self.path).read_bytes(), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._scope.builtins
        super().exec_module(module)
