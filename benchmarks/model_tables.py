"""The tables about real models and their attention, for `tables.py`."""

from statistics import geometric_mean
from typing import Any

from keep import rows
from kernelbench import table

Row = dict[str, Any]

SETTINGS = {"bf16": "bf16", "fp32": "float32", "tf32": "TF32 on both sides"}
NAMES = {
    "llama-1b": "Llama-3.2-1B",
    "qwen-1.5b": "Qwen2.5-1.5B",
    "gemma-2b": "Gemma-2-2B",
    "olmoe": "OLMoE",
    "bert": "BERT-base",
    "t5": "T5-base",
    "vit": "ViT-B/16",
    "convnext": "ConvNeXt-T",
    "resnet": "ResNet-50",
    "whisper": "Whisper-small's encoder",
}
_TRAINED = {"llama": NAMES["llama-1b"], "llama-lora": "The same with LoRA", "vit": NAMES["vit"]}
_PEERS = {"cudnn": "cuDNN", "flex": "FlexAttention", "efficient": "PyTorch's efficient attention"}


def speedups(setting: str) -> list[float]:
    return [row["speedup"] for row in rows("models") if row["setting"] == setting and row["model"] in NAMES]


def inference() -> str:
    found = {(row["model"], row["setting"]): row for row in rows("models")}

    def cell(row: Row) -> str:
        memory = row["peak_bytes"] / row["baseline"]["peak_bytes"]
        return f"**{row['speedup']:.2f}x**, {row['ms']:.1f} ms, {memory:.1f}x"

    body = [[name, *(cell(found[model, setting]) for setting in SETTINGS)] for model, name in NAMES.items()]
    means = ["Geomean", *(f"**{geometric_mean(speedups(setting)):.2f}x**" for setting in SETTINGS)]
    return table(["Model", *SETTINGS.values()], [*body, means])


def costs() -> str:
    (large,), (load,) = [row for row in rows("models") if row["model"] == "llama-8b"], rows("load")
    total, waited = large["seconds"]["total"], large["seconds"]["waited"]
    body = [
        [
            "Optimizing Llama-3.1-8B's shape in bf16",
            f"{total - waited:.0f} s, and {waited:.0f} s waiting for other jobs' turns on the card",
            "300 s",
        ],
        ["Its peak of tensors, over the model's own", f"{large['optimizing_peak_over_own']:.2f}x", "1.5x"],
        ["Its speedup", f"{large['speedup']:.2f}x", ""],
        *(
            [
                f"BERT-base from `load` to the first result, with {state} caches",
                f"{load[f'load, {state}']} s; `torch.compile` takes {load[f'torch.compile, {state}']} s",
                "At most 5 s more",
            ]
            for state in ("cold", "warm")
        ),
    ]
    return table(["Measure", "Found", "Aim"], body)


def attention() -> str:
    timed = [row for row in rows("attention") if "ms" in row]
    backward = {(row["group"], row["size"]): row["speedup"]["ratio"] for row in timed if row["backward"]}
    body = [
        [
            row["group"],
            f"{row['batch']} x {row['heads']} x {row['queries']} x {row['size']}",
            f"{row['key_heads']} x {row['keys']}",
            _PEERS[row["baseline"]],
            f"{row['ms']:.3f}",
            f"{row['speedup']['ratio']:.2f}x",
            f"{row['aim']}x" if row["aim"] else "",
            f"{ratio:.2f}x" if (ratio := backward.get((row["group"], row["size"]))) else "",
        ]
        for row in timed
        if not row["backward"]
    ]
    return table(["Group", "Queries", "Heads x keys", "Baseline", "Forward, ms", "Speedup", "Aim", "Backward"], body)


def decoding() -> str:
    found = {(row["model"], row["batch"], row["work"]): row for row in rows("decoding")}

    def line(model: str, batch: int) -> list[object]:
        step, whole = found[model, batch, "step"], found[model, batch, "generate"]
        rates, firsts = whole["tokens_per_s"], whole["first_token_ms"]
        others = rates.keys() - {"burnish"}
        return [
            NAMES[model],
            batch,
            f"{step['ms']['burnish']:.2f} ms, **{step['speedup']:.3f}x**",
            f"{step['device_ms']['burnish']:.2f} ms, "
            f"{step['device_ms']['torch.compile'] / step['device_ms']['burnish']:.2f}x",
            f"{step['of_floor']:.0%}, {step['of_floor_on_device']:.0%}",
            f"**{whole['speedup']:.2f}x**",
            f"{rates['burnish']:,.0f} ({max(map(rates.get, others)):,.0f})",
            f"{firsts['burnish']:.0f} ({min(map(firsts.get, others)):.0f})",
        ]

    header = ["Model", "Batch", "A step", "On the device", "Of the floor", "`generate`", "Tokens/s", "First token, ms"]
    return table(header, [line(*each) for each in sorted({key[:2] for key in found})])


def step_speedups() -> list[float]:
    return [row["speedup"] for row in rows("training") if row["work"] in _TRAINED]


def training() -> str:
    body = [
        [
            name,
            f"{row['baseline']}, {row['ms'][row['baseline']]:.1f} ms",
            f"{row['report']['runs_as']}, {row['ms']['burnish']:.1f} ms",
            "{:.3f}x ({:.2f} to {:.2f})".format(row["speedup"], *row["interval"]),
            f"{row['peak_bytes']['burnish'] / row['peak_bytes'][row['baseline']]:.2f}x",
        ]
        for work, name in _TRAINED.items()
        for row in rows("training")
        if row["work"] == work
    ]
    mean = ["Geomean", "", "", f"**{geometric_mean(step_speedups()):.3f}x**", ""]
    return table(["Model", "Baseline", "Result", "Speedup", "Peak memory"], [*body, mean])


def losses() -> str:
    (row,) = (each for each in rows("training") if each["work"] == "losses")
    return table(["Curves", "Mean distance"], ([pair, f"{gap:.1e}"] for pair, gap in row["distances"].items()))


def traffic() -> str:
    (row,) = rows("traffic")
    body = [
        [side, f"{each['median_ms']:.2f}", f"{each['p99_ms']:.2f}", f"{each['requests_per_s']:,.0f}"]
        for side, each in row["latency"].items()
    ]
    rounds = row["growth_by_round"]
    return (
        table(["Side", "Median, ms", "99th percentile, ms", "Requests a second"], body)
        + f"\n\nOf {row['sampled']} sampled results, {len(row['faults'])} broke the tolerance rule. In Burnish's "
        f"{len(rounds)} rounds there were {sum(each['compilations'] for each in rounds)} compilations.\n"
        f"Memory grew by {rounds[0]['bytes'] / 1e6:.0f} MB in the first, "
        f"and by {sum(each['bytes'] for each in rounds[1:]) / 1e6:.0f} MB in all the others."
    )
