"""Builds a solution in C++ or CUDA, with the PyTorch or the TVM-FFI binding."""

import fcntl
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from burnish.core.source import digest
from burnish.core.task import MissingToolError
from burnish.formats.documents import Record

_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".cu")
# The benchmarks link these unasked. Here only a solution that uses one needs it to be installed.
_LIBRARIES = {"-lcuda": r"\bcu[A-Z]\w+ ?\(|cutlass/", "-lcublas": r"\bcublas", "-lcublasLt": r"\bcublasLt"}
_ABSENT = re.compile(
    r"fatal error: ((?:cutlass/|cute/|cudnn|cublas|nccl|Python\.h)\S*): No such file|cannot find (-l(?:cu|nv|nccl)\w*)"
)


@dataclass(frozen=True)
class Build:
    binding: str
    cflags: tuple[str, ...]
    cuda_cflags: tuple[str, ...]
    ld_flags: tuple[str, ...]

    libraries: tuple[str, ...]

    @classmethod
    def of(cls, spec: Record, sources: Sequence[str]) -> "Build":
        """Each dialect has defaults of its own. SOL-ExecBench's lists `languages`."""
        binding = spec.get("binding", str, "torch" if spec.has("languages") else "tvm-ffi")
        if binding not in ("torch", "tvm-ffi"):
            spec.refuse(f"the binding {binding!r} is unknown. Use torch or tvm-ffi")
        options = spec.child("compile_options", required=False)
        fast = ("-O3", "--use_fast_math") if spec.has("compile_options") else ()
        libraries = [flag for flag, use in _LIBRARIES.items() if any(re.search(use, text) for text in sources)]
        flags = options.strings("cflags"), options.strings("cuda_cflags", fast), options.strings("ld_flags")
        return cls(binding, *flags, tuple(libraries))

    def run(self, files: Sequence[Path], folder: Path, device: torch.device) -> Any:
        """The loaded module. It is built in `folder`, once for each setting."""
        compiled = [str(file) for file in files if file.suffix in _COMPILED]
        cuda = any(file.endswith(".cu") for file in compiled)
        self._check_tools(cuda, device)
        arch = torch.cuda.get_device_capability(device) if cuda else None
        name = f"burnish_solution_{digest(self, folder, arch, torch.__version__, sys.version)}"
        (work := folder / name).mkdir(exist_ok=True)
        with (work / "build.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (work / "lock").unlink(missing_ok=True)  # PyTorch would wait for ever on the one that a killed build left
            try:
                return self._build(name, compiled, cuda, work)
            except RuntimeError as error:
                if absent := _ABSENT.search(str(error)):
                    fix = "Set CUTLASS_DIR to a copy of CUTLASS" if "/" in (absent[1] or "") else "Install its library"
                    raise MissingToolError(f"The solution needs {absent[1] or absent[2]}. {fix}.") from None
                first = re.search(r"^(?!\[\d).*\berror\b ?:.*", str(error), re.MULTILINE)
                cause = first[0].replace(f"{folder}/", "") if first else error
                raise RuntimeError(f"does not build: {cause}") from None

    def _check_tools(self, cuda: bool, device: torch.device) -> None:
        from torch.utils import cpp_extension  # it takes a second, and warns where there is no GPU

        if self.binding == "tvm-ffi" and importlib.util.find_spec("tvm_ffi") is None:
            raise MissingToolError("The solution uses the TVM-FFI binding. Run `pip install apache-tvm-ffi`.")
        if cuda and device.type != "cuda":
            raise MissingToolError("The solution is in CUDA, which needs an NVIDIA GPU. Judge it on one.")
        if cuda and not (cpp_extension.CUDA_HOME and Path(cpp_extension.CUDA_HOME, "bin", "nvcc").exists()):
            raise MissingToolError("The solution is in CUDA, and there is no nvcc. Install it, or set CUDA_HOME.")
        if not shutil.which("ninja"):  # it may be in a virtual environment that was not activated
            os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        for tool in ("ninja", os.environ.get("CXX", "c++").split()[0]):
            if not shutil.which(tool):
                raise MissingToolError(f"Building the solution needs `{tool}`. Install it.")

    def _build(self, name: str, files: list[str], cuda: bool, work: Path) -> Any:
        from torch.utils import cpp_extension

        cutlass = Path(os.environ.get("CUTLASS_DIR", "/usr/local/cutlass"))
        includes = [work.parent, cutlass / "include", cutlass / "tools/util/include"]
        toolkit = [f"-L{cpp_extension.CUDA_HOME}/lib64/stubs", *self.libraries] if cuda else []
        settings: dict[str, Any] = {
            "extra_cflags": list(self.cflags),
            "extra_cuda_cflags": list(self.cuda_cflags),
            "extra_ldflags": [*toolkit, *self.ld_flags],
            "extra_include_paths": [str(path) for path in includes if path.is_dir()],
            "build_directory": str(work),
        }
        if self.binding == "torch":
            return cpp_extension.load(name, files, **settings)
        return importlib.import_module("tvm_ffi.cpp").load(
            name,
            cpp_files=[file for file in files if not file.endswith(".cu")],
            cuda_files=[file for file in files if file.endswith(".cu")],
            **settings,
        )
