"""A sliding maximum. Doubling the window does a hundredth of the comparisons, a gain that no noise can hide."""

PROBLEM = """\
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.max_pool2d(x, (1, 2048), 1)
def get_inputs(): return [torch.randn(1, 1, 3, 4096)]
"""
_DOUBLING = """\
import torch
def doubled(x):
    for power in range(11):
        x = torch.maximum(x[..., : -(2**power)], x[..., 2**power :])
    return x
"""
FAST = _DOUBLING + "class ModelNew(Model):\n    def forward(self, x):\n        return doubled(x)\n"
FAST_REGION = _DOUBLING + "def forward(x):\n    return (doubled(x),)\n"


def wrong(source):
    return source.replace("maximum", "minimum")
