"""Compiles a candidate's kernels on the CPU and reads what they need, so that hopeless ones never reach the card."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from burnish.codegen import nvrtc, triton_api
from burnish.codegen.binaries import usage_of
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


def call_on_meta(candidate: Candidate, inputs: Sequence[TensorSpec]) -> None:
    """Only where launches compile and do not run."""
    candidate.load()(*(spec.empty("meta") for spec in inputs))


def build(candidate: Candidate, inputs: Sequence[TensorSpec], arch: int, launchers: bool = False) -> list[Binary]:
    """Fill the caches with every kernel that `candidate` launches, and with Triton's launch stubs if asked."""
    return build_launches(lambda: call_on_meta(candidate, inputs), arch, launchers)


def build_launches(call: Callable[[], object], arch: int, launchers: bool = False) -> list[Binary]:
    """The same for any function that launches kernels on meta tensors."""
    with triton_api.compiling_only(arch) as kernels, nvrtc.recording_only() as launches:
        call()
        for kernel in kernels if launchers else ():
            triton_api.build_launcher(kernel)
    return [
        *(_binary(kernel.name, kernel.asm["cubin"], kernel.metadata.shared) for kernel in kernels),
        *(_binary(launch.name, launch.cubin, launch.shared_bytes) for launch in launches),
    ]


def _binary(name: str, cubin: bytes, shared_bytes: int) -> Binary:
    used = next(function for function in usage_of(cubin) if function.name == name)
    return Binary(name, used.registers, used.stack_bytes, shared_bytes)


def preload(candidate: Candidate, inputs: Sequence[TensorSpec]) -> None:
    """Do in this process all that a first call would, short of running. That work then needs no turn on the GPU."""
    with triton_api.compiling_only(None) as kernels, nvrtc.recording_only() as launches:
        call_on_meta(candidate, inputs)
        for kernel in kernels:
            triton_api.load_onto_device(kernel)
    for launch in launches:
        launch.load_onto_device()


@contextmanager
def preloading_in_parallel() -> Iterator[None]:
    """Inside, launches on meta tensors only compile for the current GPU, on all cores and without using the card."""
    with triton_api.compiling_in_parallel(), nvrtc.recording_only() as launches:
        yield
    for launch in launches:
        launch.load_onto_device()
