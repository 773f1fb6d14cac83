"""Marks ids in a bitmap, so an id that a row holds twice counts once."""

from torch import nn


class ModelNew(nn.Module):
    def __init__(self, rows, features):
        super().__init__()
        self.table = nn.Embedding(rows, features)

    def forward(self, ids):
        present = self.table.weight.new_zeros(len(ids), self.table.num_embeddings).scatter_(1, ids, 1.0)
        return present @ self.table.weight / ids.shape[1]
