"""A sequence mixer in bf16, as in Hyena and in audio networks: each channel has a filter of 127 taps."""

import torch
import torch.nn.functional as F

TAPS = 127


class Model(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.filter = torch.nn.Conv1d(width, width, TAPS, padding=TAPS // 2, groups=width, bias=False).bfloat16()

    def forward(self, signal: torch.Tensor) -> torch.Tensor:
        return F.silu(self.filter(signal))


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(8, 1024, 4096, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return [1024]
