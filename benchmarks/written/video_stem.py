"""The first layer of a video network, in float32. With three channels cuDNN does without TF32, so nothing may round."""

import torch


class Model(torch.nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convolution = torch.nn.Conv3d(3, channels, (3, 7, 7))

    def forward(self, clips: torch.Tensor) -> torch.Tensor:
        return self.convolution(clips).relu()


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(4, 3, 16, 112, 112)]


def get_init_inputs() -> list[int]:
    return [64]
