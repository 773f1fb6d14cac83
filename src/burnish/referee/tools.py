"""Runs a candidate under NVIDIA's compute-sanitizer and Nsight Compute.

As `python -m burnish.referee.tools FILE`, this is the program that they run.
"""

import csv
import os
import pickle
import re
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from burnish.judge.confined import ConfinedWorker
from burnish.judge.workers import WorkerError
from burnish.referee import portable
from burnish.referee.judgement import Judgement, RejectionError
from burnish.referee.parties import Parties
from burnish.referee.remote import zygote_for
from burnish.referee.runner import Runner
from burnish.referee.trials import Trial

_SLOWDOWN = 5  # on the time limit: both tools replay or instrument every kernel
_PADDING_BYTES = "65536"  # allocations lie back to back otherwise, and a read past one is a valid read of the next
_COUNTERS = {
    "gpu__time_duration.sum": "ns",
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed": "DRAM %",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed": "compute %",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": "tensor core %",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "occupancy %",
    "lts__t_sector_hit_rate.pct": "L2 hits %",
}


def sanitize(parties: Parties, found: Judgement) -> None:
    """Without PyTorch's caching allocator each tensor is an allocation of its own, whose bounds memcheck knows."""
    options = ["--tool", "memcheck", "--report-api-errors", "no", "--print-limit", "5", "--padding", _PADDING_BYTES]
    output = _under("compute-sanitizer", options, parties, found, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
    if output is None:
        return
    if fault := sanitizer_fault(output):
        raise RejectionError("memory", f"compute-sanitizer found: {fault}", "a load or store lacks its mask or bound")
    if "ERROR SUMMARY: 0 errors" in output:
        found.sanitizer = "memcheck found no error"
    else:
        found.notes.append(f"compute-sanitizer did not run: {_gist(output)}")


def profile(parties: Parties, found: Judgement) -> None:
    options = ["--profile-from-start", "off", "--clock-control", "none", "--csv", "--print-units", "base"]
    output = _under("ncu", [*options, "--metrics", ",".join(_COUNTERS)], parties, found, {})
    found.profile = counters(output or "")
    if output is not None and not found.profile:
        found.notes.append(f"ncu gave no counters: {_gist(output)}")


def sanitizer_fault(output: str) -> str | None:
    fault = re.search(r"=+ (Invalid __\w+__ \w+ of size \d+[^\n]*)\n=+\s+(at [^\n]*)", output)
    return f"{fault[1]} {fault[2]}" if fault else None


def counters(output: str) -> dict[str, dict[str, float]]:
    """By kernel, of its last launch."""
    kernels: dict[str, dict[str, float]] = {}
    for row in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        number = (row.get("Metric Value") or "").replace(",", "")
        if row.get("Metric Name") in _COUNTERS and re.fullmatch(r"[\d.]+", number):
            kernels.setdefault(row["Kernel Name"], {})[_COUNTERS[row["Metric Name"]]] = float(number)
    return kernels


def _gist(output: str) -> str:
    lines = output.strip().splitlines() or ["no output"]
    return next((line for line in lines if "error" in line.lower()), lines[-1]).strip("= ")[:200]


def _under(tool: str, options: list[str], parties: Parties, found: Judgement, more: dict[str, str]) -> str | None:
    """What the tool printed. It runs inside a worker, whose limits and clean-up then cover it."""
    candidate = parties.candidate
    path = shutil.which(tool) or shutil.which(tool, path=f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin")
    if parties.device.type != "cuda" or path is None:
        found.notes.append(f"{tool} did not run: it {'needs a GPU' if path else 'is not installed'}")
        return None
    file = candidate.setup.log.with_name("call.pickle")
    file.write_bytes(
        portable.dumps((replace(candidate.setup, log=file.with_suffix(".log")), parties.draws.make(Trial(""))))
    )
    environment = {**candidate.environment, **more, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [path, *options, sys.executable, "-P", "-m", __name__, str(file)]
    with closing(ConfinedWorker(zygote_for(parties.device), environment, candidate.limits.memory_bytes)) as worker:
        try:
            return str(worker.call(_output_of, command, timeout=_SLOWDOWN * candidate.limits.timeout_s))
        except WorkerError as error:
            return f"error: {error}"


def _output_of(command: list[str]) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    output = done.stdout[-(1 << 20) :]
    return (
        output
        if done.returncode == 0 or sanitizer_fault(output)
        else f"error: status {done.returncode}: {_gist(output)}"
    )


def _run_once(file: Path) -> None:
    setup, inputs = pickle.loads(file.read_bytes())
    runner = Runner(setup)
    runner.load()
    runner.run_profiled(inputs)
    torch.cuda.synchronize()


if __name__ == "__main__":
    _run_once(Path(sys.argv[1]))
