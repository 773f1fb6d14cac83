"""Fills 4 GB of host memory in steps of 64 MB, then sleeps."""

import time

from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        self.blocks = []
        for _ in range(62):
            self.blocks.append(b"x" * 64_000_000)
            time.sleep(0.02)
        while True:
            time.sleep(1)
