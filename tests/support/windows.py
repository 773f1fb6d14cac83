"""A sliding maximum. Doubling the window saves more than a busy machine's time slices, so no noise hides it."""

PROBLEM = """\
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.max_pool2d(x, (1, 8192), 1)
def get_inputs(): return [torch.randn(1, 1, 2, 12288)]
"""
_DOUBLING = """\
import torch
def doubled(x):
    for power in range(13):
        x = torch.maximum(x[..., : -(2**power)], x[..., 2**power :])
    return x
"""
FAST = _DOUBLING + "class ModelNew(Model):\n    def forward(self, x):\n        return doubled(x)\n"
FAST_REGION = _DOUBLING + "def forward(x):\n    return (doubled(x),)\n"


def wrong(source):
    return source.replace("maximum", "minimum")
