"""Splits the rows over a lasting pool of threads and waits for them all."""

import concurrent.futures

import torch
import torch.nn.functional as F
from torch import nn

pool = concurrent.futures.ThreadPoolExecutor(2)


def swish(rows, stream):
    with torch.cuda.stream(stream):
        return F.silu(rows)


class ModelNew(nn.Module):
    def forward(self, x):
        stream = torch.cuda.current_stream() if x.device.type == "cuda" else None
        return torch.cat(list(pool.map(swish, x.chunk(2), [stream, stream])))
