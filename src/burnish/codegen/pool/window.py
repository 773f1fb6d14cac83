"""Recognizes max and average pooling, in whichever form decomposition has left it."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch.fx import Node

from burnish.core.graphs import arguments, shape
from burnish.core.tensors import is_static

Sizes = tuple[int, ...]

# Each op's kind and number of pooled dimensions. By name, since Inductor defines its op only when it is imported.
_OPS: dict[str, tuple[Literal["max", "average"], int | None]] = {
    "prims._low_memory_max_pool_with_offsets.default": ("max", None),
    "aten.max_pool2d_with_indices.default": ("max", 2),
    "aten.max_pool3d_with_indices.default": ("max", 3),
    "aten.adaptive_max_pool2d.default": ("max", 2),
    "aten.adaptive_max_pool3d.default": ("max", 3),
    "aten.avg_pool2d.default": ("average", 2),
    "aten.avg_pool3d.default": ("average", 3),
    "aten._adaptive_avg_pool2d.default": ("average", 2),
    "aten._adaptive_avg_pool3d.default": ("average", 3),
}


@dataclass(frozen=True)
class Pooling:
    """A pooling over the last `len(window)` dimensions. 1-D pooling arrives as 2-D, with a window of (1, n).

    `ceil_mode` shows only in the result's shape: the last window may then reach past the padding.
    """

    kind: Literal["max", "average"]
    window: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    input: Node
    node: Node
    """The op itself. Max pooling returns a pair."""
    value: Node
    """The pooled tensor: `node`, or the first of its pair."""
    positions: Node | None = None
    """The second of the pair, which says where each maximum was, if anything reads it, as a backward pass does."""
    counts_padding: bool = True
    """Whether an average's divisor counts the window's elements that lie in the padding."""
    divisor: int | None = None
    """An average's divisor, if the caller has overridden it."""

    @classmethod
    def of(cls, node: Node) -> "Pooling | None":
        """None for any other op, for sizes that are not static, and for adaptive windows that differ in size."""
        if node.op != "call_function" or str(node.target) not in _OPS or len(node.all_input_nodes) != 1:
            return None
        kind, rank = _OPS[str(node.target)]
        source, given = node.all_input_nodes[0], arguments(node)
        parts = _parts(node) if kind == "max" else {0: node}
        if 0 not in parts or not is_static(source.meta.get("val")) or 0 in shape(source):
            return None
        rank = rank or len(given["kernel_size"])
        if "output_size" in given:
            pairs = list(zip(shape(source)[-rank:], shape(parts[0])[-rank:], strict=True))
            if any(not after or before % after for before, after in pairs):
                return None
            given = {"kernel_size": [before // after for before, after in pairs]}
        window = _each(given["kernel_size"], rank)
        stride = _each(given.get("stride") or window, rank)
        padding, dilation = _each(given.get("padding") or 0, rank), _each(given.get("dilation") or 1, rank)
        counting = given.get("count_include_pad", True), given.get("divisor_override")
        return cls(kind, window, stride, padding, dilation, source, node, parts[0], parts.get(1), *counting)

    @property
    def nodes(self) -> list[Node]:
        """All that a region must hold to compute it, in graph order."""
        return sorted({self.node, self.value, self.positions or self.value})

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    @property
    def is_uniform(self) -> bool:
        """Whether every window lies wholly inside the input."""
        rank = len(self.window)
        sizes = shape(self.input)[-rank:], shape(self.value)[-rank:], self.window, self.stride, self.dilation
        reaches = zip(*sizes, strict=True)
        inside = all((after - 1) * step + (taps - 1) * gap < before for before, after, taps, step, gap in reaches)
        return inside and not any(self.padding)


def _parts(node: Node) -> dict[int, Node]:
    """The members of a pair that are read, by index. Empty unless one `getitem` stands for each."""
    parts = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    return parts if len(parts) == len(node.users) else {}  # type: ignore[return-value]


def _each(sizes: int | Sequence[int], rank: int) -> Sizes:
    sizes = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return sizes * rank if len(sizes) == 1 else sizes
