"""For the tests that take tens of gigabytes, of which a card holds one at a time."""

import gc
from contextlib import contextmanager

import torch

from burnish.judge.lease import Lease


@contextmanager
def whole_card():
    """As a decorator too. Others queue meanwhile, so compile beforehand what takes long."""
    with Lease(torch.device("cuda", 0)).hold():
        yield
        gc.collect()
