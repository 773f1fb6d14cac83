"""The conditions that a run needs of its process."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from burnish.core import dynamo_api
from burnish.judge import checks
from burnish.search.executor import shared_zygote


@contextmanager
def conditions(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # Inductor's advice to give up accuracy
        stack.enter_context(dynamo_api.roomy_recompile_limits())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            shared_zygote()
            checks.warm_up(device)
        yield
