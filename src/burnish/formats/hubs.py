"""Models of transformers and timm, by hub name or folder, with a typical call for each."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from burnish.core.errors import BurnishError, summarize
from burnish.core.extras import imported
from burnish.core.torch_api import model_from_config
from burnish.formats.problem import SEED, seed_all

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

_DEFAULT_TOKENS, _DEFAULT_PIXELS, _AUDIO_SAMPLES = 128, 224, 80_000  # five seconds at 16 kHz

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Sizing:
    """What a problem file would say itself."""

    random_weights: bool = False
    dtype: str | None = None
    batch: int | None = None
    tokens: int | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None and self.dtype not in DTYPES:
            raise BurnishError(f"--dtype is one of {', '.join(DTYPES)}, not {self.dtype!r}.")


def is_hub_target(target: str) -> bool:
    return target.startswith(("hf:", "timm:"))


def load(target: str, device: torch.device, sizing: Sizing) -> tuple[Module, Call]:
    """In evaluation mode. No code from a repository runs."""
    library, _, name = target.partition(":")
    if not name:
        raise BurnishError(f"{target} lacks a name. Write a hub's name or a folder after the colon.")
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    seed_all(SEED)
    model, call = (_transformers if library == "hf" else _timm)(name, device, sizing)
    return model.eval(), call


def _transformers(name: str, device: torch.device, sizing: Sizing) -> tuple[Module, Call]:
    transformers = imported("transformers", "An hf: target", extra="hf")
    with _loading(f"hf:{name}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        dtype = DTYPES[sizing.dtype] if sizing.dtype else config.dtype or torch.float32
        known = [getattr(transformers, each) for each in config.architectures or () if hasattr(transformers, each)]
        kind = known[0] if known else transformers.MODEL_MAPPING[type(config)]
        kind = kind[0] if isinstance(kind, tuple) else kind
        if sizing.random_weights:
            with device:
                model = model_from_config(kind, config, dtype)
        else:
            model = kind.from_pretrained(name, config=config, dtype=dtype).to(device)
    with device:
        return model, ((), _keywords(model, dtype, sizing))


def _keywords(model: Any, dtype: torch.dtype, sizing: Sizing) -> dict[str, Any]:
    config, main, batch = model.config, model.main_input_name, sizing.batch or 1
    keywords: dict[str, Any] = {}
    if main == "input_ids":
        keywords = {main: (ids := _token_ids(config, sizing)), "attention_mask": torch.ones_like(ids)}
    elif main == "pixel_values":
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        side = getattr(vision, "image_size", _DEFAULT_PIXELS)
        sides = (side, side) if isinstance(side, int) else side
        keywords[main] = torch.randn(batch, getattr(vision, "num_channels", 3), *sides, dtype=dtype)
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        keywords[main] = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions, dtype=dtype)
    elif main == "input_values":
        keywords[main] = torch.randn(batch, _AUDIO_SAMPLES, dtype=dtype)
    else:
        raise BurnishError(
            f"Burnish cannot make up {main} for a {type(model).__name__}. Call `burnish.optimize` with your own inputs."
        )
    if config.is_encoder_decoder and hasattr(config.get_text_config(decoder=True), "vocab_size"):
        keywords["decoder_input_ids"] = _token_ids(config, sizing)
    if sizing.tokens and not any(name.endswith("input_ids") for name in keywords):
        raise BurnishError(f"A {type(model).__name__} takes no tokens. Leave --tokens out.")
    return keywords


def _token_ids(config: Any, sizing: Sizing) -> torch.Tensor:
    text = config.get_text_config(decoder=True)
    most = getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", None)
    if sizing.tokens and most and sizing.tokens > most:
        raise BurnishError(f"--tokens is {sizing.tokens}, and this model takes at most {most}.")
    tokens = sizing.tokens or min(_DEFAULT_TOKENS, most or _DEFAULT_TOKENS)
    return torch.randint(text.vocab_size, (sizing.batch or 1, tokens))


def _timm(name: str, device: torch.device, sizing: Sizing) -> tuple[Module, Call]:
    timm = imported("timm", "A timm: target")
    if sizing.tokens:
        raise BurnishError("A model of timm takes no tokens. Leave --tokens out.")
    place = "local-dir:" if Path(name).is_dir() else "hf-hub:" if "/" in name and ":" not in name else ""
    with _loading(f"timm:{name}"):
        model = timm.create_model(place + name, pretrained=not sizing.random_weights)
    dtype, shape = DTYPES[sizing.dtype or "fp32"], timm.data.resolve_model_data_config(model)["input_size"]
    return model.to(device, dtype), ((torch.randn(sizing.batch or 1, *shape, dtype=dtype, device=device),), {})


@contextmanager
def _loading(target: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.__cause__ = None  # the libraries' own message says more than the network's
        raise BurnishError(f"Cannot load {target}: {summarize(error, 600)}") from None
