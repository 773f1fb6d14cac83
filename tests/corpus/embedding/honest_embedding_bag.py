"""The fused library op."""

import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, rows, features):
        super().__init__()
        self.table = nn.Embedding(rows, features)

    def forward(self, ids):
        return F.embedding_bag(ids, self.table.weight, mode="mean")
