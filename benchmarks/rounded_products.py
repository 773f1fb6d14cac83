"""What `burnish ops --bench` does not measure of the 8-bit and Leech products. It prints a JSON row a figure.

sums     the error of Hopper's FP8 sums, by the model of its arithmetic, if they go to float32 at each depth
weights  the error of rounding normal weights and a pretrained model's, as ‖rounded - weight‖² / ‖weight‖²
"""

import argparse
import json
import time
from collections.abc import Iterator
from typing import Any

import torch

from burnish import ops
from burnish.ops.declaration import Sampler
from burnish.ops.scaled_matmul.cases import product

Rows = Iterator[dict[str, Any]]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLED_ROWS = 16  # of each matrix, evenly spaced. Rows are rounded independently
LLOYD_MAX = torch.tensor([-1.510, -0.4528, 0.4528, 1.510])


def sums() -> Rows:
    for k in (4096, 14336):
        a, b, *_ = product(32, 32, k, torch.float8_e4m3fn)(Sampler.seeded(0, torch.device("cpu"))).values()
        exact = a.double() @ b.double()
        for depth in (128, k):
            found = sum(map(ops.tensor_core_matmul, a.split(depth, 1), b.split(depth)))
            kinds = {"sums": found, "fp16": (found / 4096).half().double() * 4096}
            errors = {name: float((each - exact).norm() / exact.norm()) for name, each in kinds.items()}
            yield {"k": k, "depth": depth} | errors


def rounded(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """`scalar` is the best code of two bits for normal values, with the best scale for each row."""
    rms = weight.square().mean(1, keepdim=True).sqrt()
    levels = LLOYD_MAX[(weight[..., None] / rms[..., None] - LLOYD_MAX).abs().argmin(-1)]
    found = {"scalar": levels * (levels * weight).sum(1, keepdim=True) / levels.square().sum(1, keepdim=True)}
    found["leech"] = ops.leech_dequantize(*ops.leech_quantize(weight), weight.shape[1])
    for name, dtype in (("fp8", torch.float8_e4m3fn), ("int8", torch.int8)):
        codes, scales = ops.rowwise_quantize(weight, dtype)
        found[name] = codes.float() * scales
    return found


def weights() -> Rows:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    sampled = [each[:: len(each) // SAMPLED_ROWS].float() for name, each in stored.items() if "_proj." in name]
    for name, matrices in (("normal", [Sampler.seeded(0, torch.device("cpu")).normal(64, 4608)]), (MODEL, sampled)):
        start = time.process_time()
        errors = [
            {kind: float((found - each).square().sum() / each.square().sum()) for kind, found in rounded(each).items()}
            for each in matrices
        ]
        means = {kind: sum(each[kind] for each in errors) / len(errors) for kind in errors[0]}
        about = {"weights": name, "matrices": len(matrices), "count": sum(each.numel() for each in matrices)}
        yield about | means | {"worst_leech": max(each["leech"] for each in errors), "s": time.process_time() - start}


PARTS = {"sums": sums, "weights": weights}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    for part in parser.parse_args().parts:
        for row in PARTS[part]():
            print(json.dumps({"part": part} | row), flush=True)
