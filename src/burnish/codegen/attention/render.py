"""Fills the attention templates. The result is a module that needs only torch and triton."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from burnish.codegen.addressing import WIDE_SPAN
from burnish.codegen.attention import offsets
from burnish.codegen.attention.bounds import bound_over_keys, fits_int32
from burnish.codegen.attention.digits import Address
from burnish.codegen.attention.masks import DEAD
from burnish.codegen.attention.repack import Repack, repacks
from burnish.codegen.attention.spec import Attention, axes_of
from burnish.codegen.attention.terms import SCORE, Term, unscaled, write
from burnish.codegen.attention.tiling import Tiling
from burnish.codegen.pointwise import TRITON_DTYPES, literal, widened
from burnish.codegen.rendering import environment
from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.core.device import Card

SURVEY_BLOCK = 8192  # elements that a program of the survey has in flight: 64 bytes for each of its threads
REPACK_LINES = 32  # that one program copies: whole sectors of the source, even where lines are innermost there

_TEMPLATES = environment("burnish.codegen.attention")
_TEMPLATES.filters["literal"] = literal


@dataclass(frozen=True)
class Survey:
    """A tensor whose largest magnitude is found before the main kernel."""

    name: str
    tensor: str
    count: int
    offset: str


def render(attention: Attention, tiling: Tiling, card: Card) -> str:
    found = attention.match
    assert not tiling.skip or (attention.mask and tiling.splits == 1), f"{tiling} has nothing to skip"
    mask = attention.mask if tiling.skip else None
    edge, edge_unit = unscaled(found.score)
    clear, clear_unit = unscaled(mask.rest if mask else found.score)
    operands = {"q": found.query, "k": found.key, "v": found.value, "out": found.result}
    partials = tiling.splits * attention.heads * attention.rows * attention.width
    packed = repacks(attention, tiling.block_n)
    spans = [partials, found.result.spec.span, *(attention.spec(node).span for node in attention.inputs)]
    spans += [each.lines * each.pitch for each in packed.values()]
    context: dict[str, Any] = {
        "att": attention,
        "tiling": tiling,
        "card": card,
        "result": found.result.spec,
        "tensors": {name: attention.tensor(operands[name].node) for name in "qkv"},
        "offsets": {name: offsets.offset(attention, each.address) for name, each in operands.items()},
        "descriptors": {name: offsets.descriptor(attention, operands[name]) for name in "kv"},
        "sides": list(dict.fromkeys(_place(attention, each, packed)[0] for each in found.score.leaves("load"))),
        "repacks": list(packed.values()),
        "repack_lines": REPACK_LINES,
        "edge": _body(attention, edge, tiling),
        "clear": _body(attention, clear, tiling, is_edge=False),
        "edge_unit": edge_unit,
        "clear_unit": clear_unit,
        # A product fused with the subtraction of its own rounded maximum would leave its rounding error behind.
        "may_fuse": not {edge.op, clear.op} & {"mul", "div", "pow", "scale"},
        "has_tanh": any("quick_tanh" in part.form for part in found.score.parts),
        "wide": max(spans) >= WIDE_SPAN,
        "section": _section(attention, card),
        "band": attention.band if mask else None,
        "summary": _summary(attention, mask.level, tiling) if mask and not attention.band else None,
    }
    return _TEMPLATES.get_template("module.py.j2").render(context | _proof(attention, tiling, card))


def _body(attention: Attention, term: Term, tiling: Tiling, is_edge: bool = True) -> list[str]:
    is_narrow, packed = fits_int32(term), repacks(attention, tiling.block_n)

    def leaf(part: Term) -> str:
        if part.op == "constant":
            dtype = torch.int32 if is_narrow and part.dtype is torch.int64 else part.dtype
            return f"tl.full([1, 1], {literal(part.number, dtype)}, {TRITON_DTYPES[dtype]})"
        if part.op == "position":
            position = offsets.offset(attention, part.address)
            return position if is_narrow else f"({position}).to(tl.int64)"
        name, address = _place(attention, part, packed)
        overhangs = is_edge and attention.keys % tiling.block_n and name == attention.tensor(part.tensor)
        inside = ", keys < KEYS, 0" if overhangs and part.varies_by_key else ""
        loaded = f"tl.load({name}_ptr + ({offsets.offset(attention, address)}){inside})"
        return widened(loaded, attention.spec(part.tensor).dtype)

    return write(term, leaf)


def _place(attention: Attention, load: Term, packed: Mapping[tuple[str, Address], Repack]) -> tuple[str, Address]:
    """The tensor and the address that the kernels read."""
    original = attention.tensor(load.tensor), load.address
    return (packed[original].name, packed[original].address) if original in packed else original


def _section(attention: Attention, card: Card) -> int:
    """The most heads whose keys and values stay in half the L2 together."""
    head_bytes = attention.keys * (attention.depth + attention.width) * attention.dtype.itemsize
    most = min(attention.heads, max(1, card.cache_bytes // 2 // head_bytes))
    return next(count for count in range(most, 0, -1) if attention.heads % count == 0)


def _summary(attention: Attention, level: Term, tiling: Tiling) -> dict[str, Any]:
    axes, alike = axes_of(level, attention.head_axes), attention.rows_alike
    distinct = tiling.block_m // alike if tiling.block_m % alike == 0 else cdiv(tiling.block_m - 1, alike) + 1
    return {
        "level": _body(attention, level, tiling),
        "masks": math.prod(axis.size for axis in axes),
        "mask_of_head": offsets.count_among("head", attention.head_axes, axes),
        "head_of_mask": offsets.first_among("mask", axes, attention.head_axes),
        "rows": next_power_of_2(min(distinct, attention.rows // alike)),
        "dead": DEAD,
    }


def _proof(attention: Attention, tiling: Tiling, card: Card) -> dict[str, Any]:
    """What the kernel needs to show that the blocks it has skipped would have changed nothing."""
    found, mask, band = attention.match, attention.mask, attention.band
    surveys: dict[tuple[str, Address], Survey] = {}

    def peak(tensor: str, address: Address) -> str:
        survey = Survey(f"peak{len(surveys)}", tensor, *offsets.every_element("at", address))
        return surveys.setdefault((tensor, address), survey).name

    def of_leaf(leaf: Term) -> Term:
        if leaf is SCORE:
            return Term("variable", f"length * {peak(attention.tensor(found.key.node), found.key.address)}")
        return Term("variable", peak(attention.tensor(leaf.tensor), leaf.address))

    hides = tiling.skip and not (band and not band.firsts and not band.ends)
    checks_values = hides and not found.may_ignore_unseen_values
    values = peak(attention.tensor(found.value.node), found.value.address) if checks_values else None
    rest = bound_over_keys(mask.rest, of_leaf) if hides and mask and mask.is_added else None
    blocks = max((cdiv(each.count, SURVEY_BLOCK) for each in surveys.values()), default=1)
    return {
        "proves": hides and bool(surveys or not band or band.ceiling > -math.inf),
        "surveys": list(surveys.values()),
        "value_peak": values,
        "rest_bound": _body(attention, rest, tiling) if rest else None,
        "survey_block": SURVEY_BLOCK,
        "survey_programs": next_power_of_2(min(blocks, 2 * card.processors)),
    }
