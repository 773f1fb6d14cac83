"""The tensors are right, but the length beside them is off by one."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, batch, span, scale):
        x = batch["x"][:, span[0] : span[1]]
        return {"sums": (x * batch["gate"]).cumsum(1) * scale, "kept": (x.clone(), span[1] - span[0] + 1)}
