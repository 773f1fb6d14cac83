"""Rounds the probabilities to float16 before the second product."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, q, k, v):
        return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1).half().float() @ v
