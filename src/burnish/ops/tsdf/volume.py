"""The volume that users hold."""

import math

import torch
from torch import Tensor

from burnish.core.dynamo_api import never_compiled
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_floats, require_shape
from burnish.ops.hashing import op
from burnish.ops.hashing.table import HashTable
from burnish.ops.tsdf import fusion, reference
from burnish.ops.tsdf.frame import SIDE, Frame

_MOST_BAND = 64  # voxels; a pixel is sampled about once for each


class TsdfVolume:
    """A truncated signed distance field, held only near surfaces, in up to `capacity` blocks of 8 x 8 x 8 voxels.

    The voxel [n, i, j, k] lies at `(8 * blocks[n] + (i, j, k)) * voxel_size`. The `truncation` is a length too, and
    is that of four voxels unless given. Each voxel keeps the mean of `channels` numbers, such as a colour.

    >>> volume = burnish.ops.TsdfVolume(0.02, 500, device="cpu")
    >>> camera = torch.tensor([[60.0, 0, 31.5], [0, 60, 23.5], [0, 0, 1]])
    >>> volume.integrate(torch.full((48, 64), 1.25), camera, torch.eye(4))
    >>> points, _ = volume.surface()
    >>> bool((points[:, 2] - 1.25).abs().max() < 1e-6)
    True
    """

    def __init__(
        self,
        voxel_size: float,
        capacity: int,
        *,
        truncation: float | None = None,
        channels: int = 0,
        device: torch.device | str = "cuda",
    ) -> None:
        self._voxel_size, self._truncation = voxel_size, 4 * voxel_size if truncation is None else truncation
        if not 0 < voxel_size < math.inf:
            raise BurnishError(f"voxel_size is {voxel_size}, and must be positive and finite.")
        if not voxel_size <= self._truncation <= _MOST_BAND * voxel_size:
            raise BurnishError(
                f"truncation is {truncation}, and must be 1 to {_MOST_BAND} voxels of {voxel_size} long."
            )
        if channels < 0:
            raise BurnishError(f"channels is {channels}, and must be at least 0.")
        self._table = HashTable(capacity, 3, dtype=torch.int32, device=device)
        self._distances = torch.zeros(capacity, SIDE, SIDE, SIDE, dtype=torch.float32, device=device)
        self._weights = torch.zeros_like(self._distances)
        self._colours = self._distances.new_zeros(*self._distances.shape, channels)
        self._has_kernels = op.takes_kernels(self.blocks.new_empty(1, 3))

    @property
    def blocks(self) -> Tensor:
        """int32 [blocks, 3], in the order in which they were first seen."""
        return self._table.keys

    @property
    def distances(self) -> Tensor:
        """[blocks, 8, 8, 8], in truncations: from -1 behind a surface to 1 in front of it."""
        return self._distances[: len(self._table)]

    @property
    def weights(self) -> Tensor:
        """[blocks, 8, 8, 8]: how many frames have seen each voxel."""
        return self._weights[: len(self._table)]

    @property
    def colours(self) -> Tensor:
        """[blocks, 8, 8, 8, channels]"""
        return self._colours[: len(self._table)]

    @never_compiled
    @torch.no_grad()
    def integrate(
        self,
        depth: Tensor,
        intrinsics: Tensor,
        extrinsics: Tensor,
        colour: Tensor | None = None,
        *,
        max_depth: float = 10.0,
    ) -> None:
        """Adds a frame. If its blocks do not all fit, it raises and changes nothing.

        depth: [height, width], along the camera's z axis; a pixel counts if it is above 0 and at most `max_depth`
        intrinsics: [3, 3], with pixels' centres at whole numbers
        extrinsics: [4, 4], from the world to the camera; both matrices are best kept on the CPU
        colour: [height, width, channels], if the volume has channels
        """
        colour = self._checked_colour(depth, colour)
        require_shape("a camera matrix's", [3, 3], intrinsics=intrinsics)
        require_shape("a homogeneous transform's", [4, 4], extrinsics=extrinsics)
        if not max_depth > 0:
            raise BurnishError(f"max_depth is {max_depth}, and must be positive.")
        frame = Frame.of(depth, colour, intrinsics, extrinsics, self._voxel_size, self._truncation, max_depth)
        stages = fusion if self._has_kernels else reference
        with torch.cuda.device(depth.device if depth.is_cuda else -1):
            if not depth.numel() or not len(touched := stages.touched_blocks(frame)):
                return
            try:
                numbers = self._table.insert(touched)
            except BurnishError:
                needed = len(op.unique(torch.cat([self.blocks, touched])))
                raise BurnishError(
                    f"The volume is full: with this frame it needs {needed} blocks, and its capacity is "
                    f"{self._table.capacity}. Nothing was changed."
                ) from None
            is_touched = numbers.new_zeros(len(self._table), dtype=torch.bool).index_fill_(0, numbers, True)
            stages.update_blocks(frame, self.blocks, is_touched, self.distances, self.weights, self.colours)

    def surface(self, min_weight: float = 1) -> tuple[Tensor, Tensor]:
        """The points [count, 3] at which the distance crosses 0 between two voxels, and their colours.

        Both voxels must have been seen `min_weight` times, and at least once.
        """
        is_seen = self.weights >= max(1, min_weight)
        here = is_seen.nonzero(as_tuple=True)
        voxels = SIDE * self.blocks[here[0]] + torch.stack(here[1:], 1).int()
        distances, points, colours = self.distances[here], [], []
        for step in torch.eye(3, dtype=torch.int32, device=voxels.device):
            there = self._table.find((voxels + step) // SIDE), *((voxels + step) % SIDE).unbind(1)
            beyond = self.distances[there]
            (crossing,) = ((there[0] >= 0) & is_seen[there] & ((distances < 0) != (beyond < 0))).nonzero(as_tuple=True)
            share = (distances / (distances - beyond))[crossing, None]
            near, far = (self.colours[tuple(each[crossing] for each in side)] for side in (here, there))
            points.append((voxels[crossing] + share * step) * self._voxel_size)
            colours.append(near.lerp(far, share))
        return torch.cat(points), torch.cat(colours)

    def _checked_colour(self, depth: Tensor, colour: Tensor | None) -> Tensor:
        require_floats(depth=depth)
        require_dimensions("[height, width]", depth=depth)
        channels = self._colours.shape[-1]
        if colour is None and channels:
            raise BurnishError(f"The volume has {channels} channels, so each frame needs a colour.")
        colour = depth.new_empty(*depth.shape, 0) if colour is None else colour
        require_shape("[height, width, the volume's channels]", [*depth.shape, channels], colour=colour)
        for name, each in {"depth": depth, "colour": colour}.items():
            if each.device != self._distances.device:
                raise BurnishError(f"{name} is on {each.device} and the volume on {self._distances.device}.")
        return colour
