"""The attention block of an image autoencoder, in float32: one head of 512 over 64 x 64 positions."""

import torch
import torch.nn.functional as F


class Model(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = torch.nn.GroupNorm(32, width)
        self.query, self.key, self.value, self.out = (torch.nn.Linear(width, width) for _ in range(4))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        tokens = self.norm(image).flatten(2).mT
        q, k, v = (project(tokens)[:, None] for project in (self.query, self.key, self.value))
        return image + self.out(F.scaled_dot_product_attention(q, k, v)[:, 0]).mT.reshape(image.shape)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2, 512, 64, 64)]


def get_init_inputs() -> list[int]:
    return [512]
