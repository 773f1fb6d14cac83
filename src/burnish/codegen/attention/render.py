"""Fills the forward's templates. The result is a module that needs only torch and triton."""

from typing import Any

from burnish.codegen.addressing import WIDE_SPAN
from burnish.codegen.attention import offsets, teams
from burnish.codegen.attention.repack import repacks
from burnish.codegen.attention.spec import Attention
from burnish.codegen.attention.terms import unscaled
from burnish.codegen.attention.tiling import Tiling
from burnish.codegen.attention.writing import TEMPLATES, Writer, may_fuse, section
from burnish.core.device import Card


def render(attention: Attention, tiling: Tiling, card: Card) -> str:
    found = attention.match
    assert not tiling.skip or attention.mask, f"{tiling} has nothing to skip"
    mask = attention.mask if tiling.skip else None
    edge, edge_unit = unscaled(found.score)
    clear, clear_unit = unscaled(mask.rest if mask else found.score)
    assert not (tiling.estimate and tiling.splits > 1), f"{tiling} would have parts without an estimate"
    assert not tiling.polynomial or attention.dtype.itemsize < 4, f"{tiling} is too coarse for float32"
    saved = attention.statistics.operands if attention.statistics else {}
    assert not (attention.needs_maximum and (tiling.lazy or tiling.estimate)), f"{tiling} does not find the maximum"
    operands = {"q": found.query, "k": found.key, "v": found.value, "out": found.result} | saved
    partials = tiling.splits * attention.heads * attention.rows * attention.width
    assert not tiling.teams or not (objection := teams.objection(attention, tiling, card)), objection
    staged = teams.staged_biases(attention, tiling.block_n) if tiling.teams else None
    names = None if staged is None else {place: each.name for place, each in staged.items()}
    writer = Writer(attention, repacks(attention, attention.tile_loads, tiling.block_n), tiling.block_n, names)
    head_bytes = attention.keys * (attention.depth + attention.width) * attention.dtype.itemsize
    context: dict[str, Any] = {
        "tiling": tiling,
        "card": card,
        "result": found.result.spec,
        "saved": {name: each.spec for name, each in saved.items()},
        "tensors": {name: attention.tensor(operands[name].node) for name in "qkv"},
        "offsets": {name: offsets.offset(attention, each.address) for name, each in operands.items()},
        "descriptors": {name: offsets.descriptor(attention, operands[name]) for name in "kv"},
        "edge": writer.body(edge),
        "clear": writer.body(clear, is_edge=False),
        "edge_unit": edge_unit,
        "clear_unit": clear_unit,
        "may_fuse": may_fuse(edge, clear),
        "wide": max(partials, found.result.spec.span, writer.largest_span) >= WIDE_SPAN,
        "section": section(attention.heads, head_bytes, card),
    }
    if staged is not None:
        context |= teams.context(attention, tiling, card, list(staged.values()), context["section"])
    context |= writer.context([found.score]) | writer.skipping(tiling.skip, tiling.block_m, card)
    return TEMPLATES.get_template("module.py.j2").render(context)
