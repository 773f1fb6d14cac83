"""A keypoint detector's head: scores, of which only the largest within 10 pixels stay."""

import torch
import torch.nn.functional as F

RADIUS = 10


class Model(torch.nn.Module):
    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        largest = F.max_pool2d(logits, 2 * RADIUS + 1, stride=1, padding=RADIUS)
        return logits.sigmoid() * (logits == largest)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(16, 17, 384, 288)]


def get_init_inputs() -> list[int]:
    return []
