"""Compiles a candidate's kernels on the CPU and reads what they need, so that hopeless ones never reach the card."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

from burnish.codegen import triton_api
from burnish.core.device import Card
from burnish.core.nouns import Candidate
from burnish.core.tensors import TensorSpec

# libdevice's trigonometry keeps a small table on the stack, and a few words parked around a loop cost nothing.
STACK_ALLOWANCE_BYTES = 64


@dataclass(frozen=True)
class Binary:
    name: str
    registers: int
    stack_bytes: int
    shared_bytes: int

    def objection(self, card: Card) -> str | None:
        """Why this kernel is not worth running on `card`."""
        if self.shared_bytes > card.shared_bytes:
            return f"{self.name} needs {self.shared_bytes} bytes of shared memory, and the card has {card.shared_bytes}"
        if self.stack_bytes > STACK_ALLOWANCE_BYTES:
            return f"{self.name} spills {self.stack_bytes} bytes a thread"
        return None


def build(candidate: Candidate, inputs: Sequence[TensorSpec], arch: int, launchers: bool = False) -> list[Binary]:
    """Fill Triton's cache with every kernel that `candidate` launches, and with their launch stubs if asked."""
    with triton_api.compiling_only(arch) as kernels:
        candidate.load()(*(spec.empty("meta") for spec in inputs))
        for kernel in kernels if launchers else ():
            triton_api.build_launcher(kernel)
    return [
        Binary(kernel.name, *_registers_and_stack(kernel.asm["cubin"]), kernel.metadata.shared) for kernel in kernels
    ]


def preload(candidate: Candidate, inputs: Sequence[TensorSpec]) -> None:
    """Do in this process all that a first call would, short of running. That work then needs no turn on the GPU."""
    with triton_api.compiling_only(None) as kernels:
        candidate.load()(*(spec.empty("meta") for spec in inputs))
        for kernel in kernels:
            triton_api.load_onto_device(kernel)


def _registers_and_stack(cubin: bytes) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton_api.cuobjdump(), "-res-usage", file.name], text=True)
    found = re.search(r"REG:(\d+) STACK:(\d+)", usage)
    assert found, f"cuobjdump gave no resource usage: {usage}"
    return int(found[1]), int(found[2])
