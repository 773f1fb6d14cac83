"""Where everything lies in the patch form, and the list of products that computes a tile.

A tile is a box of cells. Its *patch* is the input that they read, held once in shared memory as 16-byte *pieces*: a
*chunk* of channels at one position. Along a chunk, the pieces of neighbouring cells follow each other, so a tap is the
same operand at another address. The cells are a product's columns. Its rows are pairs of a member and an output
channel, with zero weights where a member lacks the tap, so few channels still fill the 64 rows of an instruction.

A *round* computes one block of channels for the members that are kept *together*, in *passes* of 64 rows.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal

from burnish.codegen.conv.geometry import Axis, Geometry
from burnish.codegen.sizes import cdiv

Arithmetic = Literal["f16", "bf16", "scaled", "tf32", "tf32x3"]

PASS_ROWS = 64
PIECE_BYTES = 16
STEP_BYTES = 2 * PASS_ROWS * PIECE_BYTES  # the weights of one instruction
CROSS, ZERO = 1 << 14, 2 << 14
"""Marks on a piece's address: it meets the weights' low parts, or it is padding."""

_HEADER_BYTES = 512  # barriers and counts
_MOST_SLOTS = 32


@cache
def _offsets(axis: Axis, span: int) -> tuple[frozenset[int], ...]:
    """For each member of a cell of this span, how far from the cell's start it reads."""
    spanned = replace(axis, window=span)
    return tuple(
        frozenset(member.offset + j * spanned.offset_step for j in range(member.count)) for member in spanned.members
    )


@dataclass(frozen=True)
class Cut:
    """One axis, cut into cells of `span` outputs and tiles of `box` cells."""

    axis: Axis
    span: int
    together: bool
    box: int

    @property
    def window(self) -> int:
        return self.axis.window or 1

    @property
    def cells(self) -> int:
        return cdiv(self.axis.size_out // self.window * self.window, self.span)

    @property
    def tiles(self) -> int:
        return cdiv(self.cells, self.box)

    @property
    def step(self) -> int:
        return self.span // self.axis.stride if self.axis.transposed else self.span * self.axis.stride

    @property
    def offsets(self) -> tuple[frozenset[int], ...]:
        return _offsets(self.axis, self.span)

    @cached_property
    def lowest(self) -> int:
        return min(itertools.chain(*self.offsets), default=0)

    @cached_property
    def reach(self) -> int:
        return max(itertools.chain(*self.offsets), default=0) - self.lowest + 1

    @cached_property
    def planes(self) -> int:
        """The patch is sorted by position modulo the step, so that neighbouring cells read neighbouring pieces."""
        return self.reach if self.box == 1 else min(self.step, self.reach)

    @cached_property
    def extent(self) -> int:
        """Of a plane."""
        return self.box + (self.reach - 1) // self.planes

    @property
    def length(self) -> int:
        """Input positions in the patch."""
        return (self.box - 1) * self.planes + self.reach

    @property
    def members(self) -> int:
        """In one round."""
        return self.span if self.together else 1

    @property
    def results(self) -> int:
        """Of one round, after the pooling."""
        return self.box * self.members // self.window


@dataclass(frozen=True)
class Crew:
    """The warps that load patches and those that finish results. Four more multiply."""

    loading: int
    finishing: int

    @property
    def warps(self) -> int:
        return 4 + self.loading + self.finishing

    @property
    def registers(self) -> tuple[int, int]:
        """Of a thread that multiplies, and of any other. A scheduler's warps have 512 between them."""
        return (168, 168) if self.warps == 12 else (160, 80)

    @property
    def widest_product(self) -> int:
        """The assembler wants one instruction's sums, and 30 more, to fit the registers that a thread starts with."""
        return 256 if self.warps == 12 else 128


@dataclass(frozen=True)
class Layout:
    geometry: Geometry
    arithmetic: Arithmetic
    cuts: tuple[Cut, Cut, Cut]
    block_c: int
    crew: Crew
    shared_limit: int
    leg_steps: int = 0
    """Instructions on large terms after which `tf32x3` parks its sums in shared memory. With 0 it never does."""

    @property
    def width(self) -> int:
        """Channels in a chunk."""
        return 4 if self.arithmetic.startswith("tf32") else 8

    @property
    def chunks(self) -> int:
        return cdiv(self.geometry.groups * self.geometry.channels_in, self.width)

    @property
    def parts(self) -> int:
        return 2 if self.arithmetic == "tf32x3" else 1

    @cached_property
    def plane_pitch(self) -> int:
        """In pieces. Eight lanes write to the last axis's planes in turn, and should meet each bank once."""
        size, planes = math.prod(cut.extent for cut in self.cuts), self.cuts[2].planes
        return size if planes == 1 else size + (cdiv(8, planes) - size) % 8

    @cached_property
    def chunk_pitch(self) -> int:
        """Odd, for the lanes that write neighbouring chunks of a channels-last input."""
        return self.plane_pitch * math.prod(cut.planes for cut in self.cuts) | 1

    @cached_property
    def columns(self) -> int:
        """Those in the halo at the end of each row are computed in vain."""
        depth, height, width = self.cuts
        used = ((depth.box - 1) * height.extent + height.box - 1) * width.extent + width.box
        unit = 8 if used <= self.crew.widest_product else 16
        return cdiv(used, unit) * unit

    @property
    def halves(self) -> int:
        """Instructions that share the columns."""
        return cdiv(self.columns, self.crew.widest_product)

    @cached_property
    def members(self) -> int:
        return math.prod(cut.members for cut in self.cuts)

    @property
    def passes(self) -> int:
        return cdiv(self.members * self.block_c, PASS_ROWS)

    @property
    def blocks(self) -> int:
        return cdiv(self.geometry.channels, self.block_c)

    @property
    def rounds(self) -> int:
        return self.blocks * math.prod(cut.span // cut.members for cut in self.cuts)

    @property
    def tiles(self) -> int:
        """Of one image."""
        return math.prod(cut.tiles for cut in self.cuts)

    @property
    def positions(self) -> int:
        return math.prod(cut.results for cut in self.cuts)

    @property
    def loads(self) -> int:
        """Chunks at positions that a tile reads."""
        return self.chunks * math.prod(cut.length for cut in self.cuts)

    @property
    def chain(self) -> int:
        """The most instructions that add large terms to one output, each of which truncates."""
        taps = math.prod(max(map(len, cut.offsets)) for cut in self.cuts)
        return cdiv(taps * cdiv(self.geometry.channels_in, self.width), 2)

    @property
    def row_pitch(self) -> int:
        """Of the sums in shared memory. Four rows of 8 floats, as a warp holds them, then lie in distinct banks."""
        return self.columns | 8

    @property
    def member_pitch(self) -> int:
        """Lanes that alternate between two members find them in different halves of the banks."""
        return self.block_c * self.row_pitch + 16

    @property
    def patch_bytes(self) -> int:
        return cdiv(self.parts * self.chunks * self.chunk_pitch + 16, 8) * 8 * PIECE_BYTES  # unused columns read on

    @property
    def sums_bytes(self) -> int:
        return cdiv(self.members * self.member_pitch, 32) * 128

    @property
    def reads(self) -> "Reads":
        shape = tuple((cut.axis, cut.span, cut.together) for cut in self.cuts)
        return _reads(self.geometry, shape, self.block_c, self.width, self.parts)

    @cached_property
    def buffers(self) -> "Buffers | None":
        """The best that fit. Weights that stay spare L2, and a second buffer of sums lets the epilogue run on."""
        stage_bytes, stages = self.reads.depth * STEP_BYTES, max(self.reads.stages, 1)
        ring = cdiv(16, self.reads.depth)  # 16 instructions cover L2's latency, and the slot that is being read
        for patches, sums, slots in ((2, 2, stages), (2, 1, stages), (2, 2, ring + 1), (2, 1, ring), (1, 1, ring)):
            slots = min(slots, stages)
            size = _HEADER_BYTES + patches * self.patch_bytes + sums * self.sums_bytes + slots * stage_bytes
            if size <= self.shared_limit and slots <= _MOST_SLOTS:
                return Buffers(patches, sums, slots, size)
        return None

    def pieces(self) -> list[list[int]]:
        """For each pass of each round, the marked addresses of its pieces, in whole stages."""
        lists = []
        for offsets, chunks in self.reads.passes:
            places = [self._address(offset) for offset in sorted(offsets)]
            high = [self.parts * chunk * self.chunk_pitch + place for place in places for chunk in chunks]
            # Small terms come first, while the sums are small: the tensor core truncates what it adds.
            small = [piece for each in high for piece in (each | CROSS, each + self.chunk_pitch)]
            found = small * (self.parts - 1) + high
            found += [each | ZERO for each in high[-1:]] * (-len(found) % (2 * self.reads.depth))
            pairs = (sorted(found[at : at + 2], key=lambda piece: piece % CROSS) for at in range(0, len(found), 2))
            lists.append([piece for pair in pairs for piece in pair])
        return lists

    def _address(self, offset: tuple[int, ...]) -> int:
        plane = place = 0
        for cut, along in zip(self.cuts, offset, strict=True):
            index, remainder = divmod(along - cut.lowest, cut.planes)
            plane, place = plane * cut.planes + remainder, place * cut.extent + index
        return plane * self.plane_pitch + place

    def __str__(self) -> str:
        cuts = self.cuts[-len(self.geometry.axes) :]
        box = "x".join(str(cut.box) for cut in cuts)
        cell = "x".join(f"{cut.span}" if cut.members == cut.span else f"({cut.span})" for cut in cuts)
        crew = f"w{self.crew.loading}+{self.crew.finishing}"
        return f"patch {self.arithmetic} c{self.block_c} {box} of {cell} {crew}" + " legs" * bool(self.leg_steps)


@dataclass(frozen=True)
class Buffers:
    patches: int
    sums: int
    slots: int
    """Of the ring of weights, a stage each."""
    shared_bytes: int


@dataclass(frozen=True)
class Reads:
    passes: tuple[tuple[frozenset[tuple[int, ...]], tuple[int, ...]], ...]
    """The offsets and chunks for which some row of a pass has a weight."""
    depth: int
    """Instructions in a stage, which is what one copy brings the weights for."""
    stages: int


@cache
def _reads(
    geometry: Geometry, shape: tuple[tuple[Axis, int, bool], ...], block_c: int, width: int, parts: int
) -> Reads:
    offsets = [_offsets(axis, span) for axis, span, _ in shape]
    apart = itertools.product(*(range(1 if together else span) for _, span, together in shape))
    members = list(itertools.product(*(range(span if together else 1) for _, span, together in shape)))
    passes = []
    for start, first in itertools.product(apart, range(0, geometry.channels, block_c)):
        rows = [(member, first + channel) for member in members for channel in range(block_c)]
        for top in range(0, len(rows), PASS_ROWS):
            real = [row for row in rows[top : top + PASS_ROWS] if row[1] < geometry.channels]
            read: set[tuple[int, ...]] = set()
            for member in {member for member, _ in real}:
                read.update(
                    itertools.product(*(each[a + b] for each, a, b in zip(offsets, start, member, strict=True)))
                )
            groups = {channel // geometry.channels_out for _, channel in real}
            bounds = ((group * geometry.channels_in, (group + 1) * geometry.channels_in) for group in groups)
            chunks = {chunk for low, high in bounds for chunk in range(low // width, cdiv(high, width))}
            passes.append((frozenset(read), tuple(sorted(chunks))))
    steps = [cdiv(len(read) * len(chunks) * (2 * parts - 1), 2) for read, chunks in passes]
    # A stage's barriers cost about a third of an instruction, and padding to whole stages costs whole ones.
    depth = min(range(1, 7), key=lambda depth: sum(cdiv(count, depth) * (3 * depth + 1) for count in steps))
    return Reads(tuple(passes), depth, sum(cdiv(count, depth) for count in steps))
