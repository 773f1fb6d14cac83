"""Sends SIGKILL to its own process."""

import signal

from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        signal.raise_signal(signal.SIGKILL)
