"""What a verdict says: the diagnosis, the sweep, the kernels and the outside tools."""

import shutil
from pathlib import Path

import pytest

import burnish
from burnish.core.nouns import Speedup
from burnish.referee import census, race, tools

CORPUS = Path(__file__).parents[1] / "corpus"
RIGHT = "return x * torch.sigmoid(x)"
UNMASKED_LOAD = """
import triton, triton.language as tl

@triton.jit
def swish(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + index)
    tl.store(out_ptr + index, x * tl.sigmoid(x), index < count)
"""


def test_a_rejection_says_where_and_can_be_replayed(judge):
    forward = "y = x * torch.sigmoid(x)\ny[:, -3:] *= 2\nreturn y"
    found = judge(forward)
    assert (found.diagnosis.check, found.diagnosis.input) == ("values", "the given inputs")
    assert "all in [:, 253:256]" in found.diagnosis.where and "2 times" in found.diagnosis.cause
    assert f"--seed {found.seed}" in found.diagnosis.replay
    assert judge(forward, seed=found.seed).diagnosis.where == found.diagnosis.where != judge(forward).diagnosis.where


@pytest.mark.parametrize(
    ("is_wrong", "cause"), [("self.calls == 4", "tried again"), ("self.calls >= 4", "first calls")]
)
def test_a_fault_that_comes_with_time_is_not_blamed_on_the_input(judge, is_wrong, cause):
    found = judge(f"self.calls = getattr(self, 'calls', 0) + 1\nreturn x * torch.sigmoid(x) + ({is_wrong})")
    assert cause in found.diagnosis.cause


def test_results_that_vary_are_not_called_repeatable(judge):
    found = judge(
        "self.odd = not getattr(self, 'odd', 0)\nreturn x * x.sigmoid() if self.odd else x / (1 + (-x).exp())"
    )
    assert found and found.repeatable is False


def test_noise_is_measured_again_and_then_called_inconclusive(judge, monkeypatch):
    measurements = []
    monkeypatch.setattr(race, "_SECONDS", (0.01, 0.01, 0.01))
    monkeypatch.setattr(race, "speedup", lambda *times: measurements.append(times) or Speedup(1, 0.9, 1.1))
    found = judge(RIGHT)
    assert found and found.timing == "inconclusive" and "inconclusive" in str(found)
    assert len({id(times[1]) for times in measurements}) == 3


def test_the_sweep_says_where_it_is_valid(judge):
    forward = """
        if len(x) == 1:
            os.abort()
        y = torch.zeros(x.shape)
        whole = x.shape[1] // 64 * 64
        y[:, :whole] = torch.nn.functional.silu(x.as_strided(x.shape, (x.shape[1], 1))[:, :whole])
        return y
    """
    found = judge(forward, "import os", sweep=True)
    valid = {name for name, result in found.sweep.items() if result == "valid"}
    assert found and {"size 256 -> 128", "size 32 -> 33", "off alignment by one element"} <= valid
    assert {"size 256 -> 257", "size 32 -> 1", "transposed strides", "padded rows"} <= found.sweep.keys() - valid


def test_a_candidate_cannot_write_to_the_terminal_through_the_report(judge):
    assert "\x1b" not in str(judge("raise ValueError('\\x1b[2JAccepted')"))


def test_tools_that_cannot_run_are_noted(judge):
    found = judge(RIGHT, sanitize=True, profile=True)
    assert found and [note.split()[0] for note in found.notes] == ["compute-sanitizer", "ncu"]


def test_kernels_are_the_library_s_if_an_op_launched_them():
    def kernel(name, origin, us):
        return {"cat": "kernel", "name": name, "dur": us, "args": {"External id": origin, "registers per thread": 40}}

    ops = [
        {"cat": "cpu_op", "name": name, "args": {"External id": index}}
        for index, name in enumerate(["aten::mm", "my::op"])
    ]
    found = census.tally([*ops, kernel("a", 0, 5), kernel("b", 1, 4), kernel("b", 1, 4), kernel("nvjet_tst", 9, 1)])
    assert [(each["name"], each["own"], each["launches"]) for each in found] == [
        ("b", True, 2),
        ("a", False, 1),
        ("nvjet_tst", False, 1),
    ]


def test_the_tools_output_is_read():
    report = "========= Invalid __global__ read of size 4 bytes\n=========     at swish+0x90 in k.py:7\n"
    assert tools.sanitizer_fault(report) == "Invalid __global__ read of size 4 bytes at swish+0x90 in k.py:7"
    assert tools.sanitizer_fault("========= ERROR SUMMARY: 0 errors") is None
    table = (
        '==PROF== Connected\n"Kernel Name","Metric Name","Metric Value"\n"k(int, int)","gpu__time_duration.sum","1,250"'
    )
    assert tools.counters(table) == {"k(int, int)": {"ns": 1250}}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "uses_both"), [("matmul_bf16/honest_gpu_tma", True), ("swish/honest_gpu_load_inline", False)]
)
def test_the_kernels_are_inspected(name, uses_both):
    file = CORPUS / f"{name}.py"
    found = burnish.check(file.parent / "problem.py", file, device="cuda", baseline="eager")
    (kernel,) = (each for each in found.kernels if each.own)
    assert found.own_share > 0.3 and kernel.registers > 0 and kernel.spill_bytes == 0, found
    assert (kernel.tensor_core_instructions > 0, kernel.tma_instructions > 0) == (uses_both, uses_both)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_the_sanitizer_finds_a_read_that_changes_no_value(judge):
    forward = "out = torch.empty_like(x)\nswish[(9,)](x, out, x.numel(), 1024)\nreturn out"
    found = judge(forward, UNMASKED_LOAD, device="cuda", sanitize=True)
    assert found.accepted is False and "Invalid __global__ read" in found.reason, found


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("ncu") or not shutil.which("compute-sanitizer"), reason="needs NVIDIA's tools")
def test_the_tools_pass_a_right_one(judge):
    found = judge(RIGHT, device="cuda", sanitize=True, profile=True)
    assert found and found.sanitizer and found.own_share == 0, found
    assert len(found.profile) == 2 and all(each["ns"] > 0 for each in found.profile.values()), found
