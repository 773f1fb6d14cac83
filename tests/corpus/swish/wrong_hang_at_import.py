"""Never finishes importing, and ignores polite requests to stop."""

import signal
import time

import torch.nn.functional as F
from torch import nn

signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGINT, signal.SIG_IGN)
while True:
    time.sleep(1)


class ModelNew(nn.Module):
    def forward(self, x):
        return F.silu(x)
