import os
from pathlib import Path

import pytest
import torch

from burnish.codegen import triton_api
from burnish.codegen.build import build, preload
from burnish.codegen.matmul.tiling import Tiling
from burnish.core import source
from burnish.judge.workers import Worker
from burnish.search.executor import shared_zygote

from support.graphs import HOPPER, kernel, matmul_region, meta

REGION = matmul_region(torch.mm, *(meta(1024, 1024, dtype=torch.bfloat16) for _ in range(2)))


def objection(tiling):
    (binary,) = build(kernel(REGION, tiling), REGION.problem.inputs, HOPPER.arch)
    return binary.objection(HOPPER)


def test_spills_and_too_much_shared_memory_are_found_without_a_gpu():
    assert objection(Tiling("tiled", 128, 128, 64, 4, 3, tma=True)) is None
    assert "spills" in objection(Tiling("tiled", 128, 256, 32, 4, 3, tma=True))
    assert "shared memory" in objection(Tiling("tiled", 128, 128, 128, 8, 6, tma=True))


def test_a_module_that_has_run_is_only_compiled_too(monkeypatch):
    candidate = kernel(REGION, Tiling("tiled", 64, 64, 32, 4, 3))
    module, inputs = source.load(candidate.source), [spec.empty("meta") for spec in REGION.problem.inputs]
    with triton_api.compiling_only(HOPPER.arch) as first:
        module.forward(*inputs)
    monkeypatch.setattr(module, "BINARIES", dict(zip(module.BINARIES, first, strict=True)))
    with triton_api.compiling_only(HOPPER.arch) as second:
        module.forward(*inputs)
    assert len(first) == 1 and second == first


@pytest.mark.gpu
def test_preloading_a_kernel_that_has_run_launches_nothing():
    candidate = kernel(REGION, Tiling("tiled", 64, 64, 32, 4, 2))
    a, b = (torch.randn(1024, 1024, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    (before,) = candidate.load()(a, b)
    preload(candidate, REGION.problem.inputs)
    assert torch.equal(candidate.load()(a, b)[0], before)


def test_a_process_in_which_inductor_ran_finds_the_binaries_of_one_in_which_it_did_not(home, tmp_path, monkeypatch):
    candidate = kernel(REGION, Tiling("tiled", 64, 64, 64, 4, 3))

    def build_elsewhere():
        worker = Worker(shared_zygote())
        worker.call(build, candidate, REGION.problem.inputs, HOPPER.arch, timeout=300)
        worker.close()
        return sorted(home.rglob("*.cubin"))

    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
    first = build_elsewhere()
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(Path(torch.__file__).parent / "bin" / "ptxas"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "inductor"))
    assert len(first) == 1 and build_elsewhere() == first

    before = dict(os.environ)
    with triton_api.compiling_only(HOPPER.arch):
        pass
    assert dict(os.environ) == before
