"""A schedule is a template's settings as JSON. It is checked field by field, and only then made into a kernel."""

import json
import re
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal

from burnish.codegen.attention import propose as attention
from burnish.codegen.conv import match as conv_match
from burnish.codegen.conv import propose as conv
from burnish.codegen.matmul import propose as matmul
from burnish.codegen.matmul import space
from burnish.codegen.pool import propose as pool
from burnish.codegen.recurrent import propose as recurrent
from burnish.codegen.reduce import propose as reduction
from burnish.codegen.scan import propose as scan
from burnish.compiler.partition import Site
from burnish.core.device import Card
from burnish.core.errors import summarize
from burnish.core.precision import Tf32
from burnish.explore.settings import CandidateError

_PORTABLE = Card("sm_80", 80, 108, 166912, 40 << 20)
"""What kernels are sized for where they can only be interpreted."""

_POWERS_OF_TWO = re.compile(r"block_\w|box|rows|cols|units|warps|vector")
_LARGEST = {"warps": 32, "stages": 16, "block_m": 256, "block_n": 256, "block_c": 256}
_LARGEST_OTHER = 1 << 16


@dataclass(frozen=True)
class Schedules:
    """Those of one region."""

    template: str
    known: Sequence[Any]
    """The template's own, best guess first. Each is a frozen dataclass."""
    render: Callable[[Any], str]
    faults: Callable[[Any], Iterator[str]] = lambda _: iter(())
    """What only this template forbids."""

    @classmethod
    def of(cls, site: Site, card: Card) -> "Schedules | None":
        region, card = site.regions[0], card if card.has_tensor_cores else _PORTABLE
        nodes, tf32, found = region.nodes, region.problem.tf32, None
        if site.template is matmul.TEMPLATE:
            product = matmul.describe(nodes, Tf32.PRODUCTS in tf32)
            render, faults = partial(matmul.render, product, card=card), partial(_matmul_faults, product, card)
            found = cls("matmul", space.tilings(product, card), render, faults)
        elif site.template is attention.TEMPLATE and (heads := attention.describe(nodes, Tf32.PRODUCTS in tf32)):
            found = cls("attention", attention.tilings(heads, card), partial(attention.render, heads, card=card))
        elif site.template is conv.TEMPLATE:
            fusion = conv_match.of_region(nodes)
            found = cls("convolution", conv.tilings_for(fusion, tf32, card), partial(conv.render, fusion, card=card))
        elif site.template is reduction.TEMPLATE and (rows := reduction.describe(nodes)):
            render, faults = partial(reduction.render, rows, card=card), partial(_reduction_faults, rows.cols)
            found = cls("reduction", reduction.tilings(rows, card), render, faults)
        elif site.template is scan.TEMPLATE:
            line = scan.describe(nodes)
            found = cls("scan", scan.tilings(line, card), lambda tiling: scan.render(line, tiling).source)
        elif site.template is pool.TEMPLATE:
            window = pool.describe(nodes)
            found = cls("pooling", pool.tilings(window, card), lambda tiling: pool.render(window, tiling).source)
        elif site.template is recurrent.TEMPLATE:
            net = recurrent.describe(nodes)
            found = cls("recurrent", recurrent.choose(net, tf32, card), partial(recurrent.render, net, card=card))
        return found if found and found.known else None

    def describe(self) -> str:
        lines = [f"- {name}: {self._expected(name, kind)}" for name, kind in self._types.items()]
        default = f"A field that is left out has its value in this schedule:\n{as_json(self.known[0])}"
        return "\n".join([f"The fields of the {self.template} template:", *lines, default])

    def kernel(self, text: str) -> str:
        """The source of the kernel for a schedule. Raises `CandidateError`, which names each field at fault."""
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise CandidateError(f"the schedule is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise CandidateError("the schedule must be a JSON object")
        faults = list(filter(None, (self._fault(name, given) for name, given in fields.items())))
        if not faults:
            values = {name: tuple(given) if isinstance(given, list) else given for name, given in fields.items()}
            faults = list(self.faults(tiling := replace(self.known[0], **values)))
        if faults:
            raise CandidateError(f"in the schedule, {'; '.join(faults)}")
        try:
            return self.render(tiling)
        except Exception as error:
            raise CandidateError(f"the {self.template} template cannot follow it ({summarize(error)})") from None

    @property
    def _types(self) -> dict[str, Any]:
        return typing.get_type_hints(type(self.known[0]))

    def _fault(self, name: str, given: Any) -> str | None:
        if (kind := self._types.get(name)) is None:
            return f"`{name}` is no field of the {self.template} template, which has {', '.join(self._types)}"
        if allowed := self._allowed(name, kind):
            fits = any(given == each and type(given) is type(each) for each in allowed)
        elif kind is int:
            fits = _is_size(name, given)
        else:
            fits = isinstance(given, list) and len(given) == len(getattr(self.known[0], name))
            fits = fits and all(_is_size(name, each) for each in given)
        return None if fits else f"`{name}` is {json.dumps(given)[:60]}, and must be {self._expected(name, kind)}"

    def _allowed(self, name: str, kind: Any) -> list[Any]:
        """Of a choice or a flag: the values that the template can give this region on this card."""
        is_choice = kind is bool or typing.get_origin(kind) is Literal
        return sorted({getattr(each, name) for each in self.known}) if is_choice else []

    def _expected(self, name: str, kind: Any) -> str:
        if allowed := self._allowed(name, kind):
            return " or ".join(map(json.dumps, allowed))
        size = f"{'a power of two' if _POWERS_OF_TWO.fullmatch(name) else 'a whole number'} from 1 to {_largest(name)}"
        return size if kind is int else f"a list of {len(getattr(self.known[0], name))}, each {size}"


def as_json(tiling: Any) -> str:
    return json.dumps(asdict(tiling))


def _largest(name: str) -> int:
    return _LARGEST.get(name, _LARGEST_OTHER)


def _is_size(name: str, given: Any) -> bool:
    return (
        type(given) is int
        and 1 <= given <= _largest(name)
        and (not _POWERS_OF_TWO.fullmatch(name) or given.bit_count() == 1)
    )


def _matmul_faults(product: Any, card: Card, tiling: matmul.Tiling) -> Iterator[str]:
    for name in ("block_m", "block_n", "block_k"):
        if getattr(tiling, name) < 16:
            yield f"`{name}` is {getattr(tiling, name)}, and a tensor core needs at least 16"
    if tiling.form == "persistent" and not tiling.tma:
        yield "`tma` must be true for the persistent form"
    oriented = tiling.oriented(product)
    if (spare := tiling.spare_bytes(oriented, card.shared_bytes)) < 0:
        most = tiling.stages + spare // tiling.stage_bytes(oriented)
        yield f"`stages` is {tiling.stages}, and shared memory holds {max(most, 0)} with these blocks"
    if (tiling.splits - 1) * tiling.steps(oriented) * tiling.block_k >= product.k:
        yield f"`splits` is {tiling.splits}, which leaves a part of K = {product.k} empty"


def _reduction_faults(length: int, tiling: Any) -> Iterator[str]:
    if tiling.form == "resident" and tiling.cols < length:
        yield f"`cols` is {tiling.cols}, and the resident form must hold a row of {length}"
    if tiling.form == "looped" and tiling.steps * tiling.cols < length:
        yield f"`steps` is {tiling.steps}, and the looped form must walk a row of {length} in blocks of `cols`"
