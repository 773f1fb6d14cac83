"""Gathers rows in Triton, and needs its ids to stay integers within the table."""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def bag(ids_ptr, table_ptr, out_ptr, IDS: tl.constexpr, N: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, N)
    ids = tl.load(ids_ptr + row * IDS + tl.arange(0, IDS))
    tl.store(out_ptr + row * N + cols, tl.sum(tl.load(table_ptr + ids[:, None] * N + cols[None, :]), 0) / IDS)


class ModelNew(nn.Module):
    def __init__(self, rows, features):
        super().__init__()
        self.table = nn.Embedding(rows, features)

    def forward(self, ids):
        assert ids.is_cuda and ids.dtype == torch.int64
        out = self.table.weight.new_empty(len(ids), self.table.embedding_dim)
        bag[(len(ids),)](ids.contiguous(), self.table.weight, out, ids.shape[1], out.shape[1])
        return out
