"""Optimizes ten architectures with random weights: `python benchmarks/models.py OUT.jsonl`. It needs no network.

Each runs in a process of its own and appends a row. Rows that OUT has are skipped.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import timm
import torch
import transformers as hf

import burnish
from burnish.formats.hubs import DTYPES
from burnish.judge import bench
from burnish.search.executor import Executor

Built = tuple[torch.nn.Module, dict[str, Any]]


def decoder(
    kind: Any, vocab: int, width: int, inner: int, layers: int, heads: int, kv_heads: int, **more: Any
) -> Built:
    sizes = {"vocab_size": vocab, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    config = kind(**sizes, num_attention_heads=heads, num_key_value_heads=kv_heads, **more)
    # Only the plain form of attention applies Gemma's soft cap.
    form = {"attn_implementation": "eager"} if kind is hf.Gemma2Config else {}
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.get_default_dtype(), **form)
    return model, {"input_ids": torch.randint(vocab, (4, 1024)), "use_cache": False}


def t5() -> Built:
    model = hf.T5ForConditionalGeneration(hf.T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12))
    ids = torch.randint(32000, (32, 384))
    return model, {"input_ids": ids, "decoder_input_ids": ids.clone(), "use_cache": False}


def whisper() -> Built:
    sizes = {"d_model": 768, "encoder_layers": 12, "encoder_ffn_dim": 3072, "decoder_layers": 1}
    config = hf.WhisperConfig(**sizes, encoder_attention_heads=12, decoder_attention_heads=12)
    return hf.WhisperModel(config).encoder, {"input_features": torch.randn(16, 80, 3000)}


def vision(name: str) -> Built:
    return timm.create_model(name), {"x": torch.randn(64, 3, 224, 224)}


TEN: dict[str, Callable[[], Built]] = {
    "llama-1b": partial(decoder, hf.LlamaConfig, 128256, 2048, 8192, 16, 32, 8, tie_word_embeddings=True),
    "qwen-1.5b": partial(decoder, hf.Qwen2Config, 151936, 1536, 8960, 28, 12, 2, tie_word_embeddings=True),
    "gemma-2b": partial(decoder, hf.Gemma2Config, 256000, 2304, 9216, 26, 8, 4, head_dim=256),
    "olmoe": partial(decoder, hf.OlmoeConfig, 50304, 2048, 1024, 16, 16, 16, num_experts=64, num_experts_per_tok=8),
    "bert": lambda: (hf.BertModel(hf.BertConfig()), {"input_ids": torch.randint(30000, (32, 384))}),
    "t5": t5,
    "vit": partial(vision, "vit_base_patch16_224"),
    "convnext": partial(vision, "convnext_tiny"),
    "resnet": partial(vision, "resnet50"),
    "whisper": whisper,
}
MODELS = TEN | {"llama-8b": partial(decoder, hf.LlamaConfig, 128256, 4096, 14336, 32, 32, 8)}
SETTINGS = {"bf16": "bf16", "fp32": "fp32", "tf32": "fp32"}
"""The dtype of each. The last allows TF32 on both sides."""


def measure(name: str, setting: str, budget: float) -> dict[str, Any]:
    torch.backends.cuda.matmul.allow_tf32 = setting == "tf32"
    torch.set_default_dtype(DTYPES[SETTINGS[setting]])
    with torch.device("cuda"):
        model, call = MODELS[name]()
    torch.set_default_dtype(torch.float32)
    with torch.no_grad():
        model.eval()(**call)
    own_peak, started = torch.cuda.max_memory_allocated(), time.monotonic()
    with noting_peaks() as peaks:
        report = burnish.explain(burnish.optimize(model, (), call, budget=budget)).to_dict()
    for region in report["regions"]:
        del region["source"]
    costs = {"budget": budget, "wall_s": time.monotonic() - started, "optimizing_peak_over_own": max(peaks) / own_peak}
    return report | costs


@contextmanager
def noting_peaks() -> Iterator[list[int]]:
    """Of the tensors on the card. While a region is judged, those of the worker are added to this process's."""
    peaks: list[int] = []
    reset, judge = torch.cuda.reset_peak_memory_stats, Executor.judge

    def resetting(*args: Any) -> None:  # as Burnish does to measure each side
        peaks.append(torch.cuda.max_memory_allocated())
        reset(*args)

    def judging(executor: Executor, step: Any, *args: Any, timeout: float) -> Any:
        if step is bench.clear:
            peaks.append(torch.cuda.memory_allocated() + judge(executor, torch.cuda.max_memory_allocated, timeout=60))
        return judge(executor, step, *args, timeout=timeout)

    with mock.patch("torch.cuda.reset_peak_memory_stats", resetting), mock.patch.object(Executor, "judge", judging):
        yield peaks
    peaks.append(torch.cuda.max_memory_allocated())


def rows_in(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def append(path: Path, row: dict[str, Any]) -> None:
    with path.open("a") as out:
        print(json.dumps(row), file=out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(TEN))
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument("--here", action="store_true", help="measure the first in this process")
    given = parser.parse_args()
    if given.here:
        name, setting = given.only[0], given.settings[0]
        append(given.out, {"model": name, "setting": setting} | measure(name, setting, given.budget))
        sys.exit()
    for setting in given.settings:
        for name in given.only:
            if not any((row["model"], row["setting"]) == (name, setting) for row in rows_in(given.out)):
                one = ["--here", "--only", name, "--settings", setting, "--budget", str(given.budget)]
                if subprocess.run([sys.executable, __file__, given.out, *one]).returncode:
                    append(given.out, {"model": name, "setting": setting, "status": "failed", "speedup": 1.0})
        ratios = [row["speedup"] for row in rows_in(given.out) if row["setting"] == setting]
        print(f"{setting}: geomean {statistics.geometric_mean(ratios):.3f}x of {len(ratios)}, least {min(ratios):.3f}x")
