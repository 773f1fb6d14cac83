"""Reads compiled GPU code: each function's registers and stack, and which special instructions it holds."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from burnish.codegen import triton_api

_USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)")
_TENSOR_CORE = re.compile(r"\b(?:[HIQDB]G?MMA|UTC\w*MMA)\b")  # mma.sync, wgmma and tcgen05
_TMA = re.compile(r"\b(?:UTMA(?:LDG|STG|REDG)|UBLK(?:CP|RED))\b")  # tensor and bulk copies


@dataclass(frozen=True)
class Function:
    name: str
    registers: int
    stack_bytes: int
    tensor_core: int | None = None
    tma: int | None = None

    def is_named(self, demangled: str) -> bool:
        """Whether a profiler may list it so. Instances of one template are not told apart."""
        head = demangled.replace("(anonymous namespace)", "")
        plain = re.split(r"[<(]", head)[0].split("::")[-1].split()[-1:]
        is_mangled = bool(plain) and self.name.startswith("_Z") and f"{len(plain[0])}{plain[0]}" in self.name
        return is_mangled or self.name == demangled


def usage_of(binary: bytes) -> list[Function]:
    """For a cubin or a shared library. A file with no GPU code has no functions."""
    return [Function(name, int(used), int(stack)) for name, used, stack in _USAGE.findall(_dump(binary, "-res-usage"))]


def functions_in(binary: bytes) -> list[Function]:
    """With the counts of instructions too, which takes a disassembly."""
    if not (functions := usage_of(binary)):
        return []
    parts = re.split(r"Function : (\S+)", _dump(binary, "-sass"))
    code = dict(zip(parts[1::2], parts[2::2], strict=True))
    return [
        Function(
            each.name,
            each.registers,
            each.stack_bytes,
            *(len(kind.findall(code[each.name])) if each.name in code else None for kind in (_TENSOR_CORE, _TMA)),
        )
        for each in functions
    ]


def _dump(binary: bytes, option: str) -> str:
    """Triton's own cuobjdump is older than the toolkit that may have built an extension, so that one's is tried too."""
    tools = [triton_api.cuobjdump(), *(str(Path(each, "cuobjdump")) for each in os.get_exec_path())]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        for tool in filter(lambda tool: Path(tool).is_file(), tools):
            environment = os.environ | {"NVDISASM_PATH": str(Path(tool).parent)}
            done = subprocess.run([tool, option, file.name], capture_output=True, text=True, env=environment)
            if done.returncode == 0:
                return done.stdout
    return ""
