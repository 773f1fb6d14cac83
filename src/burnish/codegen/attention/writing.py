"""What the forward's and the backward's templates are both filled with: terms as code, and the means of skipping."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from burnish.codegen.attention import offsets
from burnish.codegen.attention.bounds import bound_over_keys, fits_int32
from burnish.codegen.attention.digits import Address
from burnish.codegen.attention.masks import DEAD
from burnish.codegen.attention.repack import Repack
from burnish.codegen.attention.spec import Attention, axes_of
from burnish.codegen.attention.terms import GRAD, SCORE, Term, write
from burnish.codegen.pointwise import TRITON_DTYPES, literal, widened
from burnish.codegen.rendering import environment
from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.core.device import Card

SURVEY_BLOCK = 8192  # elements that a program of the survey has in flight: 64 bytes for each of its threads
REPACK_LINES = 32  # that one program copies: whole sectors of the source, even where lines are innermost there

TEMPLATES = environment("burnish.codegen.attention")
TEMPLATES.filters["literal"] = literal


@dataclass(frozen=True)
class Survey:
    """A tensor whose largest magnitude is found before the main kernel."""

    name: str
    tensor: str
    count: int
    offset: str


@dataclass(frozen=True)
class Writer:
    attention: Attention
    packed: Mapping[tuple[str, Address], Repack]
    reach: int
    """The keys that a tile may ask for come in whole multiples of this."""
    staged: Mapping[tuple[str, Address], str] | None = None
    """For Gluon, the names of the tiles that the kernel has loaded already."""

    @property
    def largest_span(self) -> int:
        spans = [self.attention.spec(node).span for node in self.attention.inputs]
        return max(*spans, *(each.lines * each.pitch for each in self.packed.values()), 0)

    def context(self, terms: Sequence[Term]) -> dict[str, Any]:
        """For kernels that compute these terms."""
        loads = (load for term in terms for load in term.leaves("load"))
        return {
            "att": self.attention,
            "sides": list(dict.fromkeys(self._place(load)[0] for load in loads)),
            "in_gluon": self.staged is not None,
            "repacks": list(self.packed.values()),
            "repack_lines": REPACK_LINES,
            "has_tanh": any("quick_tanh" in part.form for term in terms for part in term.parts),
        }

    def body(self, term: Term, is_edge: bool = True) -> list[str]:
        attention, is_narrow = self.attention, fits_int32(term)

        def leaf(part: Term) -> str:
            if part.op == "constant":
                dtype = torch.int32 if is_narrow and part.dtype is torch.int64 else part.dtype
                make = "tl.full([1, 1], " if self.staged is None else "tl.cast("  # a tile would need a layout
                return f"{make}{literal(part.number, dtype)}, {TRITON_DTYPES[dtype]})"
            if part.op == "position":
                position = offsets.offset(attention, part.address)
                return position if is_narrow else f"({position}).to(tl.int64)"
            name, address = self._place(part)
            if self.staged and (name, address) in self.staged:
                return widened(self.staged[name, address], attention.spec(part.tensor).dtype)
            end = next((each.pitch for each in self.packed.values() if each.name == name), attention.keys)
            overhangs = is_edge and end % self.reach and part.varies_by_key
            inside = f", keys < {'KEYS' if end == attention.keys else end}, 0" if overhangs else ""
            loaded = f"tl.load({name}_ptr + ({offsets.offset(attention, address)}){inside})"
            return widened(loaded, attention.spec(part.tensor).dtype)

        return write(term, leaf)

    def skipping(self, skip: bool, block_m: int, card: Card, gradients: Sequence[Term] = ()) -> dict[str, Any]:
        """How hidden blocks are found, and what shows that they would have changed nothing."""
        attention = self.attention
        found, mask, band = attention.match, attention.mask if skip else None, attention.band if skip else None
        surveys: dict[tuple[str, Address], Survey] = {}

        def peak(node: torch.fx.Node | None, address: Address) -> str:
            survey = Survey(f"peak{len(surveys)}", attention.tensor(node), *offsets.every_element("at", address))
            return surveys.setdefault((survey.tensor, address), survey).name

        def of_leaf(leaf: Term) -> Term:
            if leaf is SCORE:
                return Term("variable", f"length * {peak(found.key.node, found.key.address)}")
            return Term("variable", "largest_grad" if leaf is GRAD else peak(leaf.tensor, leaf.address))

        hides = skip and not (band and not band.firsts and not band.ends)
        checks = hides and not found.may_ignore_unseen_values
        values = peak(found.value.node, found.value.address) if checks else None
        keys = peak(found.key.node, found.key.address) if checks and gradients else None
        rest = bound_over_keys(mask.rest, of_leaf) if hides and mask and mask.is_added else None
        bounds = [bound_over_keys(each, of_leaf) for each in gradients if checks]
        blocks = max((cdiv(each.count, SURVEY_BLOCK) for each in surveys.values()), default=1)
        return {
            "band": band,
            "summary": self._summary(mask.level, block_m) if mask and not band else None,
            "proves": hides and bool(surveys or not band or band.ceiling > -math.inf),
            "surveys": list(surveys.values()),
            "value_peak": values,
            "key_peak": keys,
            "rest_bound": self.body(rest) if rest else None,
            "gradient_bounds": [self.body(each) for each in bounds if each],
            "survey_block": SURVEY_BLOCK,
            "survey_programs": next_power_of_2(min(blocks, 2 * card.processors)),
        }

    def _summary(self, level: Term, block_m: int) -> dict[str, Any]:
        attention = self.attention
        axes, alike = axes_of(level, attention.head_axes), attention.rows_alike
        distinct = block_m // alike if block_m % alike == 0 else cdiv(block_m - 1, alike) + 1
        return {
            "level": self.body(level),
            "masks": math.prod(axis.size for axis in axes),
            "mask_of_head": offsets.count_among("head", attention.head_axes, axes),
            "head_of_mask": offsets.first_among("mask", axes, attention.head_axes),
            "rows": next_power_of_2(min(distinct, attention.rows // alike)),
            "dead": DEAD,
        }

    def _place(self, load: Term) -> tuple[str, Address]:
        """The tensor and the address that the kernels read."""
        original = self.attention.tensor(load.tensor), load.address
        return (self.packed[original].name, self.packed[original].address) if original in self.packed else original


def may_fuse(*scores: Term) -> bool:
    """A product fused with the subtraction of its own rounded maximum would leave its rounding error behind."""
    return not {each.op for each in scores} & {"mul", "div", "pow", "scale"}


def section(heads: int, head_bytes: int, card: Card) -> int:
    """The most heads whose streamed tensors stay in half the L2 together."""
    most = min(heads, max(1, card.cache_bytes // 2 // head_bytes))
    return next(count for count in range(most, 0, -1) if heads % count == 0)
