"""What this machine can do."""

import os
import platform
import shutil
from dataclasses import asdict
from typing import Any

import torch

from burnish.core.device import Card, resolve_device
from burnish.judge.ceilings import measure_ceilings
from burnish.judge.lease import Lease
from burnish.search.tuner import machine_name, software_versions
from burnish.store.database import Store


def examine(device_name: str) -> dict[str, Any]:
    """Versions, the device with its ceilings (measured if the store has none), and what is missing."""
    device = resolve_device(device_name)
    card = Card.of(device)
    store = Store(machine_name(card))
    if (ceilings := store.ceilings()) is None:
        with Lease(device).hold():
            ceilings = measure_ceilings(device)
        store.save_ceilings(ceilings)

    problems = []
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        problems.append("No C compiler: Triton cannot launch kernels. Install gcc.")
    if not shutil.which(os.environ.get("CXX", "g++")):
        problems.append("No C++ compiler: torch.compile cannot compile for the CPU. Install g++.")
    if device.type == "cpu" and not torch.cuda.is_available():
        problems.append("No NVIDIA GPU: Burnish optimizes for the CPU, with rewrites and Inductor.")
    elif device.type == "cuda" and not card.has_tensor_cores:
        problems.append("This GPU is older than Ampere: Burnish uses rewrites and Inductor only.")
    return {
        "software": f"Python {platform.python_version()}, {software_versions()}",
        "device": str(device),
        "card": asdict(card),
        "kernels": ["tiled"] * card.has_tensor_cores + ["persistent"] * (card.arch == 90),
        "ceilings": asdict(ceilings),
        "store": str(store.path),
        "problems": problems,
    }


def describe(findings: dict[str, Any]) -> str:
    card, ceilings = findings["card"], findings["ceilings"]
    units = f"sm_{card['arch']}, {card['processors']} SMs" if card["arch"] else f"{card['processors']} threads"
    rates = ", ".join(f"{name} {rate / 1e12:.3g} TFLOP/s" for name, rate in ceilings["flops_per_s"].items())
    rows = {
        "software": findings["software"],
        "device": f"{findings['device']}: {card['name']} ({units})",
        "kernels": ", ".join(findings["kernels"]) or "none",
        "ceilings": f"copy {ceilings['bytes_per_s'] / 1e9:.0f} GB/s, {rates}",
        "store": findings["store"],
    }
    return "\n".join([*(f"{name:<10}{text}" for name, text in rows.items()), *findings["problems"]])
