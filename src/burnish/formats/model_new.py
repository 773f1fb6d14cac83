"""A solution in KernelBench's format that runs a saved plan."""

import importlib.util
from pathlib import Path

from burnish.formats import problem

NAME = "model_new.py"

_CLASS = '''

# The problem ends here. The rest was written by Burnish.

import pathlib

import torch

import burnish


class ModelNew(torch.nn.Module):
    """Runs the plan that lies beside this file or, where only the file's text was taken, in the folder below."""

    def __init__(self, *arguments):
        super().__init__()
        self.model = Model(*arguments)
        self.is_loaded = False

    @torch.no_grad()  # the plan is for inference, and a call that needs gradients would go without it
    def forward(self, *inputs):
        if not self.is_loaded:  # only now has the model been moved to its device
            file = pathlib.Path(globals().get("__file__", "unnamed"))
            is_in_plan = file.name == "model_new.py" and file.with_name("manifest.json").exists()
            plan = file.parent if is_in_plan else FOLDER
            self.model, self.is_loaded = burnish.load(plan, self.model), True
        return self.model(*inputs)
'''


def solution(path: Path, plan: Path) -> str:
    """It holds the problem's own text, so that its weights are drawn in the same order."""
    text = importlib.util.decode_source(problem.read(path))
    return text.rstrip() + "\n" + _CLASS.replace("FOLDER", repr(str(plan.resolve())))
