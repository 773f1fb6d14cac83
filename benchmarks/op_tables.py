"""Writes the tables of docs/ops/benchmarks.md from the rows in benchmarks/results: `make docs`."""

from collections.abc import Iterable, Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

from keep import rows
from kernelbench import table
from tables import PAGE as MAIN_PAGE
from tables import filled

import burnish.ops  # noqa: F401  (fills OPS)
from burnish.codegen import triton_api
from burnish.ops.ahead import META
from burnish.ops.registration import OPS

PAGE = MAIN_PAGE.parent / "ops" / "benchmarks.md"
Row = dict[str, Any]
Aim = tuple[str, str, str, str]


class Pass(NamedTuple):
    """A forward, or a training step, of the kernel that is shipped for its case."""

    ms: float
    """On the device alone, if that was timed."""
    peer: str
    speedup: float
    whole_call: float
    floor_fraction: float
    is_on_device: bool

    @classmethod
    def of(cls, found: Row, kernel: str) -> "Pass":
        best = found["on_device"] or found
        ms, whole_call = best["kernels_ms"][kernel], found["peer_ms"] / found["kernels_ms"][kernel]
        fraction = best["floor_fraction"] * best["ms"] / ms
        return cls(ms, best["peer"], best["peer_ms"] / ms, whole_call, fraction, best is not found)


def measured() -> dict[tuple[str, str], tuple[Pass, Pass | None]]:
    """A row has the times of all of an op's kernels, so it stays true when the choice among them changes."""
    found = {}
    for row in sorted(rows("ops"), key=lambda each: each["name"]):
        op = OPS[row["name"]].op
        with triton_api.compiling_only(90):
            kernel = op.choose(*op.arguments(row["case"], META)).name
        found[op.name, row["case"]] = Pass.of(row, kernel), row["training"] and Pass.of(row["training"], kernel)
    return found


MEASURED = measured()


def passes(name: str, *cases: str, training: bool = False) -> list[Pass]:
    """Of the cases whose names start with one of these, or of all."""
    chosen = (both for (op, case), both in MEASURED.items() if op == name and case.startswith(cases or ""))
    return [each for both in chosen if (each := both[training])]


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}x"


def span(ratios: Iterable[float]) -> str:
    least, *_, most = sorted(2 * list(ratios))
    return " to ".join(dict.fromkeys(map(times, (least, most))))


def gain(name: str, *cases: str, training: bool = False) -> str:
    return span(each.speedup for each in passes(name, *cases, training=training))


def both_gains(name: str, *cases: str) -> str:
    return f"{gain(name, *cases)}; training {gain(name, *cases, training=True)}"


def where(name: str, /, **values: Any) -> list[Row]:
    return [row for row in rows(name) if values.items() <= row.items()]


def contest(group: str, baseline: str, case: str = "", training: bool = False) -> str:
    found = (row for row in where("sparse_attention", group=group, training=training) if case in row["case"])
    return span(
        each["speedup"] for row in found for name, each in row["against"].items() if name.startswith(baseline)
    )  # fmt: skip


def attention_aims() -> Iterator[Aim]:
    (million,), (offloaded,) = where("pair_ops", part="million"), where("sparse_attention", group="offloaded")
    (fp8,), (indexer,) = where("sparse_attention", group="fp8"), passes("indexer_topk", "tokens_64k")
    yield "`triangle_attention`, N = 384 to 768 ‡", "trifast", "1.3x", both_gains("triangle_attention", "crop")
    yield "`triangle_multiplication`", "`torch.compile`", "2x", both_gains("triangle_multiplication")
    yield "`indexer_topk`, 64K tokens", "", "60 ms", f"{indexer.ms:.0f} ms"
    memory = f"{million['peak_bytes'] / 1e9:.1f} GB, in {million['ms'] / 1e3:.1f} s"
    yield "`indexer_topk`, 2^20 tokens: memory beyond the inputs", "", "6.2 GB", memory
    sharing = "`sparse_attention`, tokens and pages, {} of a query's list kept by the next"
    yield sharing.format("80%"), "Our `one-query`", "1.5x", contest("sharing", "one-query", " 80%")
    yield sharing.format("none"), "Our `one-query`", "0.95x", contest("sharing", "one-query", " 0%")
    fla = f"{contest('fla', 'fla')}; training {contest('fla', 'fla', training=True)}"
    yield "`native_sparse_attention`, 64K tokens, groups of 16 ‡", "fla", "1.2x", fla
    small = (row for row in where("sparse_attention", group="native") if row["shipped"] == "key-major")
    yield (
        "The same in groups of 1 and 4",
        "Our `one-query`",
        "1.5x",
        span(each["against"]["one-query"]["speedup"] for each in small),
    )
    skipping = "`block_sparse_attention`, 16K tokens, half skipped"
    yield skipping, "Our attention template", "1.3x", contest("skipping", "template")
    yield "The same", "Dense cuDNN", "", contest("skipping", "cudnn")
    yield "`entmax_attention`, scattered weights", "adasplash", "1.2x", both_gains("entmax_attention", "dense")
    yield "`entmax_attention`, local weights", "adasplash", "1.2x", both_gains("entmax_attention", "local")
    narrow = times(fp8["ms"]["cudnn"] / fp8["ms"]["overlapped-freely"])
    yield "`fp8_attention`, 16K tokens, with the rounding", "cuDNN in bf16", "1.2x", narrow
    yield "`int4_attention`, 32K keys, batches 1 and 8", "FlashAttention in bf16", "1.5x", contest("int4", "bf16")
    card_gb, cache_gb = (offloaded[f"{each}_gb_for_32_layers"] for each in ("card", "cache"))
    rate = f"{offloaded['tokens_a_second_of_32_layers_attention']:.0f} tokens/s, with {card_gb:.0f} GB on the card"
    yield f"`OffloadedCache`, the attention of 32 layers over a cache of {cache_gb:.0f} GB", "", "", rate


def product_aims() -> Iterator[Aim]:
    def mean_of(*groups: str) -> str:
        return times(geometric_mean(row["speedup"]["ratio"] for row in rows("matmul") if row["group"] in groups))

    yield "Half-precision products, geomean of 36 shapes ‡", "cuBLAS", "1.05x", mean_of("bf16", "fp16")
    yield "SwiGLU, geomean of 16 shapes ‡", "cuBLAS and a compiled activation", "1.15x", mean_of("swiglu")
    yield "`scaled_matmul`, FP8", "`torch._scaled_mm`", "1x", gain("scaled_matmul", "fp8")
    yield "`scaled_matmul`, INT8", "`torch._int_mm`", "1x", gain("scaled_matmul", "int8")
    yield "`int4_linear`, 1 and 16 rows ‡", "cuBLAS on 16 bits", "2.5x", gain("int4_linear", "gptq", "awq")
    yield "`nf4_linear`, 1 and 16 rows", "bitsandbytes", "1.2x", gain("nf4_linear", "1", "square")
    yield "`nf4_dequantize`", "bitsandbytes", "1x", gain("nf4_dequantize")
    yield "`leech_linear`, 1 and 8 rows", "cuBLAS on 16 bits", "2x", gain("leech_linear", "down", "up", "eight")
    models = "qwen3", "olmoe", "half_mixtral"
    means = (
        geometric_mean(each.speedup for each in passes("fused_experts", *models, training=t)) for t in (False, True)
    )
    both = "; training ".join(map(times, means))
    yield "`fused_experts`, geomean of 5 layers", "`torch._grouped_mm`, compiled", "1.3x", both
    ieee = gain("reproducible_linear", "decode")
    yield "`reproducible_linear`, IEEE, 1 to 16 rows", "Widening for cuBLAS", "1.5x", ieee
    muon = span(row["speedup"] for row in where("optimizers", fraction=None))
    yield "`Muon`, a step on Llama 3.2 1B's matrices †‡", "`torch.optim.Muon`", "2x", muon
    yield "`inverse_root`, n = 256 to 2048 †", "Batched `eigh`", "5x", gain("inverse_root")
    (codec,) = rows("bf16_codec")
    rates = f"{codec['pack_gb_s']:.0f} and {codec['unpack_gb_s']:.0f} GB/s"
    yield "`bf16_pack` and `bf16_unpack`, 128 MB", "", "500 GB/s", rates
    cores = rows("tensor_cores")
    mismatches = str(sum(row["shipped_mismatches"] for row in cores))
    yield f"`tensor_core_matmul`: mismatches in 2^20 dot products of each of {len(cores)} formats", "", "0", mismatches


def scientific_aims() -> Iterator[Aim]:
    converged = span(row["speedup"] for row in where("transport", part="converged"))
    yield "`sinkhorn`, 8192 x 8192, to equal marginal error †‡", "POT", "12x", converged
    points = both_gains("sinkhorn_points", "features", "space")
    yield "`sinkhorn_points`", "flash-sinkhorn with TF32", "1x", points
    (warping,) = passes("soft_dtw", "features", training=True)
    warped = f"{times(warping.speedup)}, {warping.ms:.2f} ms"
    yield "`soft_dtw`, 32 pairs of 512 x 64, training", "pysdtw", "5x, 4 ms", warped
    for what, *cases in (("long paths and sliding windows", "long", "sliding"), ("short paths", "depth_4", "many")):
        yield f"`signature`, {what}", "Compiled PyTorch", "10x", both_gains("signature", *cases)
    (long,) = (row["on_device"] for row in where("ops", name="signature", case="long"))
    yield "`signature`, long paths", "pySigLib", "1x", times(long["peers_ms"]["pysiglib"] / long["ms"])
    plain = [MEASURED["tensor_product", case][0] for case in ("mace_first_layer", "mace", "mace_float64", "mace_large")]
    share = " to ".join(f"{pick(each.floor_fraction for each in plain):.0%}" for pick in (min, max))
    yield "`tensor_product`, MACE's two layers", "Copy bandwidth", "80%", share
    yield "The same", "e3nn", "10x", span(each.speedup for each in plain)
    yield "Its second layer, with message passing", "e3nn", "10x", gain("tensor_product", "mace_messages")
    forces = span(row["speedup"] for row in rows("tensor_products"))
    yield "The same with a double backward, in float64 and float32 †‡", "e3nn", "", forces
    wavelets = where("convolution_layers", part="wavelet")
    memory = span(row["peak_bytes"]["burnish"] / row["peak_bytes"]["plain"] for row in wavelets)
    yield "`WTConv2d`, a training step †", "The plain form", "4x", layers(wavelets, "plain", "burnish")
    yield "The same †", "The plain form, compiled", "", layers(wavelets, "compiled", "burnish")
    yield "The same †", "The transforms as sums, compiled", "", layers(wavelets, "sums", "burnish")
    traced = span(row["traces"]["sums"]["ms"] / row["traces"]["burnish"]["ms"] for row in wavelets)
    yield "The same, by its kernels' time in a profile", "The transforms as sums, compiled", "", traced
    yield "Its memory", "The plain form's", "0.5x", memory
    spiking, modes = where("convolution_layers", part="spiking"), ("collapsed", "preserved")
    yield "`spiking_conv2d`, K = 4, forward and training †", "Step by step", "3x", layers(spiking, "plain", *modes)
    yield "The same †", "Step by step, compiled", "", layers(spiking, "compiled", *modes)
    for product, aim in (("spmv", "1.5x"), ("spmm", "1.5x"), ("spgemm", "")):
        found = [row for row in where("sparse_matrices", product=product) if "speedup" in row]
        what = f"`{product}`, geomean of {len({row['matrix'] for row in found})} matrices"
        yield what + " †" * (not aim), "cuSPARSE", aim, times(geometric_mean(row["speedup"] for row in found))
    yield "`knn`", "`cdist` and `topk`", "3x", gain("knn")
    for what, label, peer, aim in (
        ("kmeans", "2^20 points", "PyTorch", ""),
        ("unique", "2^24 keys", "`torch.unique`", "2x"),
    ):
        yield f"`{what}`, {label} †", peer, aim, span(row["speedup"] for row in where("points", what=what))
    dropped = sum(row["dropped"] for row in where("points", what="table"))
    yield "`HashTable`: keys dropped at 50%, 95% and 100% load", "", "0", str(dropped)
    (dice,) = where("cfr", game="liars_dice")
    yield f"`CFRPlusSolver`, {dice['states']:,} states †", "OpenSpiel's C++, on one core", "50x", times(dice["speedup"])


def layers(found: list[Row], baseline: str, *forms: str) -> str:
    return span(row["ms"][baseline] / row["ms"][form] for row in found for form in forms)


def every_case() -> str:
    def cells(one: Pass | None) -> list[str]:
        if one is None:
            return ["", ""]
        return [times(one.speedup) if one.is_on_device else "", times(one.whole_call)]

    on_h200 = {(row["name"], row["case"]) for row in where("ops", card="NVIDIA H200")}
    body = [
        [
            f"`{name}`",
            case + " ‡" * ((name, case) in on_h200),
            f"{1e3 * forward.ms:,.0f}{'' if forward.is_on_device else ' †'}",
            f"{forward.floor_fraction:.0%}",
            forward.peer,
            *cells(forward),
            *cells(training),
        ]
        for (name, case), (forward, training) in MEASURED.items()
    ]
    return table(["Op", "Case", "µs", "Of floor", "Peer", "Forward", "†", "Training", "†"], body)


def matrices() -> str:
    def repaid(row: Row) -> str:
        return f"{calls:,}" if (calls := row["calls_to_repay"]) else "never"

    body = []
    for name in dict.fromkeys(row["matrix"] for row in rows("sparse_matrices")):
        found = [where("sparse_matrices", matrix=name, channels=each)[0] for each in (1, 32, 128)]
        cells = [f"{times(row['speedup'])}, `{row['format']}`, {repaid(row)}" for row in found]
        planning = max(row["planning_ms"] for row in found)
        body.append([name, f"{found[0]['entries']:,}", f"{planning:.0f}", *cells])
    return table(["Matrix", "Entries", "Planning, ms", "SpMV", "32 channels", "128 channels"], body)


def dispatch() -> str:
    body = [
        [row["product"], f"{row['skew']:.0f}", f"{row['gain_over_static']:.3f}x", f"{row['regret']:.1%}"]
        for row in rows("experts")
        if "regret" in row
    ]
    return table(["Product", "Skew", "Over static dispatch", "Regret against trying every shape"], body)


def mixed() -> str:
    body = [
        [
            row["tokens"],
            *(f"{1e3 * row['ms'][each]:.0f}" for each in ("four_bits", "mixed", "full")),
            *(f"{row['error'][each]:.3f}" for each in ("four_bits", "mixed")),
        ]
        for row in where("experts", part="mixed", skew=1.0)
    ]
    return table(["Tokens", "Four bits, µs", "Mixed, µs", "bf16, µs", "Error of four bits", "Error of mixed"], body)


def chunks() -> str:
    def cells(length: int, training: bool) -> list[str]:
        (row,) = where("scan_chunks", length=length, training=training)
        ms, fastest = row["ms"], min(row["ms"], key=row["ms"].get)
        return [f"{1e3 * ms[row['shipped']]:,.0f}", fastest, f"{ms[row['shipped']] / ms[fastest] - 1:.0%}"]

    body = [
        [
            f"{row['batch']} x {row['length']:,}",
            row["shipped"],
            *cells(row["length"], False),
            *cells(row["length"], True),
        ]
        for row in where("scan_chunks", training=False)
    ]
    columns = (each for name in ("Forward", "Training") for each in (f"{name}, µs", "Fastest", "Regret"))
    return table(["Batch x length", "Shipped", *columns], body)


def page() -> str:
    head = ["What", "Beside", "Aim", "Measured"]
    aims = {"attention": attention_aims, "products": product_aims, "scientific": scientific_aims}
    others = {"cases": every_case(), "matrices": matrices(), "dispatch": dispatch(), "mixed": mixed()}
    others["chunks"] = chunks()
    return filled(PAGE, {name: table(head, each()) for name, each in aims.items()} | others)


if __name__ == "__main__":
    PAGE.write_text(page())
