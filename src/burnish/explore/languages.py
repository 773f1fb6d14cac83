"""The languages that an answer may be in, and how its code blocks become one Python file for the referee."""

import re
import subprocess
import tempfile
import textwrap
from functools import cached_property
from pathlib import Path

from burnish.codegen import triton_api
from burnish.core.device import Card
from burnish.core.errors import BurnishError, summarize
from burnish.explore.graphs import Traced
from burnish.explore.history import fenced
from burnish.explore.moves import Proposal
from burnish.explore.schedules import Schedules
from burnish.explore.settings import CandidateError
from burnish.explore.subjects import Subject

_ONE_FILE = "Give the whole file in one ```python block."
INSTRUCTIONS = {
    "pytorch": f"Answer in PyTorch. {_ONE_FILE}",
    "triton": 'Answer with Triton kernels. Where TF32 is forbidden, pass `input_precision="ieee"` or `"tf32x3"` to '
    f"`tl.dot`. {_ONE_FILE}",
    "gluon": "Answer with Gluon kernels (`from triton.experimental import gluon`, and its `language as gl`), which "
    f"spell out their layouts. {_ONE_FILE}",
    "cuda": "Answer in CUDA C++, in a ```cuda block, whose text the Python file gets as `CUDA_SOURCE`. In a ```python "
    "block, build it with `torch.utils.cpp_extension.load_inline` and launch on PyTorch's current stream.",
    "ptx": "Answer in PTX, in a ```ptx block. If you are shown a Triton kernel, lower it yourself, and better than "
    "its compiler would. In a ```python block, start an entry with `launch(name, grid, block, *arguments, shared=0)`, "
    "which is defined already. Tensors pass as 64-bit pointers, ints as 32 bits and floats as float32.",
    "schedule": "Answer with a schedule for an existing kernel template: one JSON object in a ```json block.",
}
_NEED_A_GPU = ("gluon", "cuda", "ptx")
_TAGS = {"python": "python py python3 triton gluon", "cuda": "cuda cu cpp c++", "ptx": "ptx", "json": "json"}
_BLOCK = re.compile(r"^[^`\n]*(`{3,})[ \t]*([\w+]*)[^`\n]*\n(.*?)^[ \t]*\1`*[ \t]*$", re.MULTILINE | re.DOTALL)
_ASSEMBLY_TIMEOUT_S = 120

_PTX_LAUNCHER = """
import ctypes
import functools

import torch


def _driver(name, *arguments):
    if status := getattr(_libcuda(), name)(*arguments):
        raise RuntimeError(f"{name} returned the CUDA error {status}")


@functools.cache
def _libcuda():
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _entry(name, shared):
    torch.cuda.synchronize()  # makes PyTorch's context current on this thread
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    _driver("cuModuleLoadData", ctypes.byref(module), PTX_SOURCE.encode())
    _driver("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
    _driver("cuFuncSetAttribute", function, 8, shared)  # the most dynamic shared memory
    return function


def launch(name, grid, block, *arguments, shared=0):
    kinds = {int: ctypes.c_int32, float: ctypes.c_float}
    values = [ctypes.c_void_p(a.data_ptr()) if torch.is_tensor(a) else kinds[type(a)](a) for a in arguments]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    grid, block = ((*([each] if isinstance(each, int) else each), 1, 1)[:3] for each in (grid, block))
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    _driver("cuLaunchKernel", _entry(name, shared), *grid, *block, shared, stream, pointers, None)
"""


class Assembler:
    """Makes solutions for one subject. It traces the reference only if asked for something that needs the graph."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.obstacle = "no template computes any part of it"
        """Why there is no graph or no schedule, if there is none."""

    @cached_property
    def traced(self) -> Traced | None:
        try:
            return Traced.of(self.subject)
        except BurnishError:
            raise
        except Exception as error:
            self.obstacle = f"it cannot be traced as one graph ({summarize(error, 160)})"
            return None

    @cached_property
    def schedules(self) -> Schedules | None:
        return Schedules.of(self.traced.site, self.subject.card) if self.traced and self.traced.site else None

    def instructions(self, language: str) -> str:
        """Raises `BurnishError` for a language that cannot be judged here."""
        check_language(language, self.subject.card)
        if language != "schedule":
            return INSTRUCTIONS[language]
        if not (self.schedules and self.traced and self.traced.site):
            raise BurnishError(f"{self.subject.name} takes no schedule: {self.obstacle}. Use another --language.")
        part = f"It computes this part of the problem: {self.traced.site.regions[0].problem.title}."
        return f"{INSTRUCTIONS[language]} {part}\n{self.schedules.describe()}"

    def from_reply(self, reply: str) -> Proposal:
        """From Markdown. A faulty answer is a refused proposal."""
        blocks = code_blocks(reply, self.subject.header.partition("(")[0])
        if not blocks:
            return Proposal(status="refused", reason="the reply has no block of code")
        is_schedule = blocks.keys() == {"json"}
        others = [tag for tag in ("ptx", "cuda") if tag in blocks]
        language = "schedule" if is_schedule else others[0] if others else language_of(blocks["python"])
        answer = "\n\n".join(fenced(code, tag) for tag, code in blocks.items()) if is_schedule or others else ""
        try:
            return Proposal(
                self._scheduled(blocks["json"]) if is_schedule else self._joined(blocks), language, "", answer
            )
        except CandidateError as error:
            return Proposal("", language, "", answer, status="refused", reason=str(error))

    def from_text(self, text: str) -> Proposal:
        """From a Python file, a schedule, or a reply in Markdown."""
        if text.lstrip().startswith("{"):
            return self.from_reply(fenced(text, "json"))
        if _BLOCK.search(text) and not _is_python(text):
            return self.from_reply(text)
        return Proposal(text, language_of(text))

    def _scheduled(self, schedule: str) -> str:
        if not (self.schedules and self.traced):
            raise CandidateError(f"the problem takes no schedule, as {self.obstacle}")
        return self.traced.around_kernel(self.schedules.kernel(schedule))

    def _joined(self, blocks: dict[str, str]) -> str:
        if "python" not in blocks:
            raise CandidateError("the reply has no ```python block that calls the kernel")
        parts = [f"{tag.upper()}_SOURCE = {_literal(blocks[tag])}\n" for tag in ("cuda", "ptx") if tag in blocks]
        if "ptx" in blocks:
            if self.subject.card.arch:
                check_ptx(blocks["ptx"], self.subject.card.arch)
            parts.append(_PTX_LAUNCHER)
        return "\n".join([*parts, blocks["python"]])


def check_language(language: str, card: Card) -> None:
    if language not in INSTRUCTIONS:
        raise BurnishError(f"Unknown language {language!r}. Use one of {', '.join(INSTRUCTIONS)}.")
    if language in _NEED_A_GPU and not card.arch:
        raise BurnishError(f"An answer in {language} cannot be judged on a CPU. Use a GPU, or --language pytorch.")


def code_blocks(reply: str, entry: str) -> dict[str, str]:
    """The last of each kind. One that defines `entry` goes before an example of its use, and a tag before none."""
    blocks = {}
    found = _BLOCK.findall(reply.replace("\r\n", "\n"))
    for _, tag, code in sorted(found, key=lambda block: (entry in block[2], bool(block[1]))):
        untagged = "json" if code.lstrip().startswith("{") else "python"
        kind = next((kind for kind, tags in _TAGS.items() if (tag.lower() or untagged) in tags.split()), None)
        if kind and code.strip():
            blocks[kind] = textwrap.dedent(code)
    return blocks


def language_of(source: str) -> str:
    marks = {"ptx": ".visible .entry", "cuda": "__global__", "gluon": "gluon.jit", "triton": "triton.jit"}
    return next((language for language, mark in marks.items() if mark in source), "pytorch")


def check_ptx(ptx: str, arch: int) -> None:
    """The driver would only say that the module is invalid. The assembler names the line."""
    target = re.search(r"\.target\s+(sm_\d+[af])", ptx)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "answer.ptx").write_text(ptx)
        command = [triton_api.ptxas(arch), f"-arch={target[1] if target else f'sm_{arch}'}", "answer.ptx"]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_ASSEMBLY_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise CandidateError(f"its PTX did not assemble in {_ASSEMBLY_TIMEOUT_S} s") from None
    if done.returncode:
        raise CandidateError(f"its PTX does not assemble: {' '.join(' '.join(done.stderr.splitlines()[:3]).split())}")


def _literal(text: str) -> str:
    """Readable where that is safe. The text ends with a line break."""
    return repr(text) if "'''" in text else f"r'''\n{text}'''"


def _is_python(text: str) -> bool:
    try:
        compile(text, "candidate", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
