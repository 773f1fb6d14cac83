"""What the kernels on `ring.py` decline. It is apart from them because Gluon is slow to import."""

from typing import Any

from torch import Tensor

from burnish.codegen.triton_api import target_arch
from burnish.ops.attention.declaring import declines_wide_heads
from burnish.ops.tile_math import INTERPRETED


def declines_teams(q: Tensor, *_: Any) -> str | None:
    is_hopper = q.device.type != "cpu" and not INTERPRETED and target_arch() == 90
    return declines_wide_heads(q) if is_hopper else "it runs on sm_90 alone"
