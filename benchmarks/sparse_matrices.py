"""SpMV, SpMM and SpGEMM beside PyTorch's CSR products, which on a GPU are cuSPARSE's with 32-bit indices.

It prints a JSON row for each matrix and product, and last the geometric means of the speedups. Matrices of four
structures are drawn. Name Matrix Market files (.mtx or .mtx.gz), such as SuiteSparse's, to add real ones.

`spmv` and `spmm` are timed as in a CUDA graph, without the host's time to launch. `planning_ms` is that of a second
plan, without the transpose, and `calls_to_repay` is how many products win it back. `spgemm` squares a matrix, and is
timed with the host. `error` is the relative distance between the two results. The exit status is 1 if one is too large.
"""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import scipy.io
import torch
from torch import Tensor

from burnish import ops
from burnish.core.device import Card, resolve_device
from burnish.core.errors import BurnishError, summarize
from burnish.judge.lease import Lease
from burnish.judge.timing import Timer
from burnish.ops.spmm import matrices
from burnish.ops.spmm.choice import FORMATS

MOST_PRODUCTS = 2**28  # of a square, beyond which cuSPARSE's workspace may not fit the card
MOST_ERROR = 1e-4  # between two float32 sums in different orders


def named_matrices(entries: int, files: list[Path]) -> Iterator[tuple[str, Tensor]]:
    yield "banded", matrices.banded(entries // 17, 8)
    yield "stencil", matrices.stencil(round((entries / 7) ** (1 / 3)), 3)
    yield "power_law", matrices.power_law(entries // 16, 16)
    yield "blocks", matrices.blocks(entries // 512, 8, 8)
    for file in files:
        read = scipy.io.mmread(file).tocoo()
        indices = torch.stack([torch.tensor(read.row), torch.tensor(read.col)])
        yield (
            file.name.removesuffix(".gz").removesuffix(".mtx"),
            torch.sparse_coo_tensor(indices, torch.tensor(read.data).float(), read.shape),
        )


def narrow_csr(matrix: Tensor) -> Tensor:
    csr = matrix.to_sparse_csr()
    return torch.sparse_csr_tensor(csr.crow_indices().int(), csr.col_indices().int(), csr.values(), csr.shape)


def race(device: torch.device, calls: dict[str, Callable[[], object]], with_host: bool) -> dict[str, Any]:
    times = Timer(device).race(calls, 0.1 * len(calls), with_host=with_host)
    ms = {name: statistics.median(each) for name, each in times.items()}
    return {"ms": ms, "speedup": ms["torch"] / ms["burnish"]}


def dense_row(matrix: Tensor, channels: int, every_format: bool) -> dict[str, Any]:
    ops.SparsePlan(matrix, channels, backward=False)
    plan = ops.SparsePlan(matrix, channels, backward=False)
    x = torch.randn(matrix.shape[1], channels, device=matrix.device)
    calls = {"burnish": partial(ops.spmm, plan, x), "torch": partial(torch.matmul, matrix, x.squeeze(1))}
    for format in FORMATS if every_format else ():
        try:
            calls[format] = partial(ops.spmm, ops.SparsePlan(matrix, channels, backward=False, format=format), x)
        except BurnishError as refusal:
            print(refusal, file=sys.stderr)
    ours, theirs = calls["burnish"]().flatten(), calls["torch"]().flatten()
    row = race(x.device, calls, with_host=False)
    saved_ms = row["ms"]["torch"] - row["ms"]["burnish"]
    return row | {
        "error": float((ours - theirs).norm() / theirs.norm()),
        "format": plan.format,
        "planning_ms": plan.planning_ms,
        "calls_to_repay": math.ceil(plan.planning_ms / saved_ms) if saved_ms > 0 else None,
    }


def square_row(matrix: Tensor) -> dict[str, Any]:
    calls = {"burnish": partial(ops.spgemm, matrix, matrix), "torch": partial(torch.matmul, matrix, matrix)}
    probe = torch.randn(len(matrix), device=matrix.device)
    ours = calls["burnish"]() @ probe
    try:
        theirs = calls["torch"]() @ probe
    except RuntimeError as error:  # cuSPARSE runs out of workspace on some matrices with a few very long rows
        twice = matrix @ (matrix @ probe)
        return {"peer_fault": summarize(error), "error": float((ours - twice).norm() / twice.norm())}
    return race(matrix.device, calls, with_host=True) | {"error": float((ours - theirs).norm() / theirs.norm())}


def can_square(matrix: Tensor) -> bool:
    is_square = matrix.shape[0] == matrix.shape[1]
    return is_square and int(matrix.crow_indices().diff()[matrix.col_indices()].sum()) <= MOST_PRODUCTS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--entries", type=int, default=2**23, help="about, in each drawn matrix")
    parser.add_argument("--channels", type=int, nargs="+", default=[1, 32, 128])
    parser.add_argument("--every-format", action="store_true", help="also time the formats that were not chosen")
    options = parser.parse_args()
    device, rows = resolve_device(options.device), []
    for name, listed in named_matrices(options.entries, options.files):
        with Lease(device).hold():
            matrix = narrow_csr(listed.to(device))
            about = {"matrix": name, "entries": len(matrix.values()), "card": Card.of(device).name}
            for channels in options.channels:
                product = {"product": "spmv" if channels == 1 else "spmm", "channels": channels}
                rows.append(about | product | dense_row(matrix, channels, options.every_format))
                print(json.dumps(rows[-1]), flush=True)
            if can_square(matrix):
                rows.append(about | {"product": "spgemm"} | square_row(matrix))
                print(json.dumps(rows[-1]), flush=True)
    timed = [row for row in rows if "speedup" in row]
    speedups = {row["product"]: [one["speedup"] for one in timed if one["product"] == row["product"]] for row in timed}
    print(json.dumps({"geomean": {product: statistics.geometric_mean(each) for product, each in speedups.items()}}))
    sys.exit(not all(row["error"] <= MOST_ERROR for row in rows))
