"""A cache for transformers' models that holds keys and values in four bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin, DynamicLayer

from burnish.core.errors import BurnishError
from burnish.hf.attention import IMPLEMENTATIONS, has_kernel
from burnish.hf.rotated import Rotated
from burnish.ops.int4_attention.encode import WIDEST_HEAD

_MOST_PACKED_QUERIES = 16  # more would unpack the cache so often that unpacking it once into memory is cheaper


class Int4Cache(DynamicCache):
    """Holds the keys and values of a model's full-attention layers in four bits, after a rotation. It is lossy.

    Pass it as a model's cache, and make it from its own `config`. With one of Burnish's names as
    `attn_implementation`, decoding reads the packed data. With any other, each layer unpacks its history at each step.
    The prompt attends to itself unrounded. No gradient passes through the cache.
    """

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config=config)
        config = config.get_text_config(decoder=True)
        self.layers: list[Any] = [Int4Layer(config) if type(each) is DynamicLayer else each for each in self.layers]
        if not any(isinstance(each, Int4Layer) for each in self.layers):
            raise BurnishError(f"Int4Cache holds plain full-attention layers, and {config.model_type} has none.")

    @property
    def nbytes(self) -> int:
        """Of the layers that it holds in four bits."""
        return sum(each.nbytes for layer in self.layers if isinstance(layer, Int4Layer) for each in layer.held)


class Int4Layer(CacheLayerMixin):
    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.reset()

    def reset(self) -> None:
        self.held: tuple[Rotated, ...] = ()
        self.is_initialized = False

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return self.held[0].dense() if self.held else None

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self.held[1].dense() if self.held else None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.held, self.is_initialized = (Rotated(key_states), Rotated(value_states)), True
        self.dtype, self.device = key_states.dtype, key_states.device

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if is_prompt := self.get_seq_length() == 0:
            self.lazy_initialization(key_states, value_states)
        keys, values = self.held
        keys.append(key_states)
        values.append(value_states)
        if is_prompt:
            return key_states, value_states
        reads_packed = self.config._attn_implementation in IMPLEMENTATIONS and has_kernel(key_states, WIDEST_HEAD)
        is_alike = (key_states.shape, key_states.dtype) == (value_states.shape, value_states.dtype)
        if reads_packed and is_alike and key_states.shape[2] <= _MOST_PACKED_QUERIES:
            return keys, values
        return keys.dense(), values.dense()

    def get_seq_length(self) -> int:
        return self.held[0].length if self.held else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise BurnishError(
                f"crop takes the number of tokens to remove as a negative number, not {tokens_to_remove}."
            )
        for each in self.held:
            each.length = max(0, each.length + int(tokens_to_remove))

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._rearrange(lambda each: each[indices.to(each.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._rearrange(lambda each: each.repeat_interleave(repeats, 0))

    def _rearrange(self, change: Callable[[Tensor], Tensor]) -> None:
        for each in self.held:
            each.rearrange(change)
