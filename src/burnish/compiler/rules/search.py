"""Beam search over sequences of steps. It is bounded by counts and never by a clock, so it always finds the same."""

import functools
from collections.abc import Container, Iterator
from dataclasses import dataclass

from burnish.compiler.rules.cost import Prices, flops
from burnish.compiler.rules.steps import STEPS
from burnish.compiler.rules.terms import Term, subterms, with_args
from burnish.core.precision import Tf32

_BEAM = 4
_MOST_STEPS = 32
_PATIENCE = 8  # steps in a row that need not pay; a batch norm and a bias in front of a convolution take six
_MOST_RESULTS = 3  # each costs the user a compilation
_LEAST_SAVING = 0.1  # of the price of the part that changes
_LEAST_FLOP_SAVING = 0.2  # which is worth a timing even where the price hardly falls
_WORST_RUNNER_UP = 3  # times the best price; the cost model is not trusted more closely


@dataclass(frozen=True)
class Result:
    term: Term
    steps: tuple[str, ...]
    price: float


@functools.lru_cache(maxsize=4096)
def search(root: Term, operands: tuple[Term, ...], tf32: Tf32) -> tuple[Result, ...]:
    """The few cheapest forms of `root` that differ in their products and convolutions, cheapest first.

    Steps start at the root. Its `operands` change only as those reach them, since each has a search of its own.
    """
    prices = Prices(tf32)
    first, *found = explore(root, subterms(operands), prices)
    distinct: dict[object, Result] = {}
    for result in sorted(found, key=lambda each: each.price):
        if len(distinct) == _MOST_RESULTS or any(result.price > _WORST_RUNNER_UP * x.price for x in distinct.values()):
            break
        if (work := _work(result.term)) not in distinct and _is_worth_timing(first, result, tf32):
            distinct[work] = result
    return tuple(distinct.values())


def explore(root: Term, settled: Container[Term], prices: Prices) -> list[Result]:
    """Every form that the beam meets, `root` first. No step is taken at a `settled` term."""
    found = {root: Result(root, (), prices.total(root))}
    beam, best = [found[root]], found[root]
    moves = functools.cache(lambda term: list(_moves(term)))
    for depth in range(_MOST_STEPS):
        fresh = []
        for state in beam:
            inside = subterms([state.term], settled)
            for old in inside:
                for name, new in moves(old):
                    if (term := _substituted(inside, old, new)) not in found:
                        found[term] = Result(term, (*state.steps, name), prices.total(term))
                        fresh.append(found[term])
        beam = sorted(fresh, key=lambda each: each.price)[:_BEAM]
        best = min([best, *beam], key=lambda each: each.price)
        if not beam or depth + 1 - len(best.steps) >= _PATIENCE:
            break
    return list(found.values())


def _moves(term: Term) -> Iterator[tuple[str, Term]]:
    return ((step.__name__, new) for step in STEPS.get(type(term.op), ()) for new in step(term))


def _substituted(inside: dict[Term, None], old: Term, new: Term) -> Term:
    """The last of `inside`, with `new` wherever it has `old`."""
    changed = {old: new}
    for term in inside:
        if not changed.keys().isdisjoint(term.args):
            changed[term] = with_args(term, [changed.get(arg, arg) for arg in term.args])
    return changed[next(reversed(inside))]


def _work(root: Term) -> tuple[int, ...]:
    return tuple(sorted(filter(None, map(flops, subterms([root])))))


def _is_worth_timing(original: Result, result: Result, tf32: Tf32) -> bool:
    before, after = subterms([original.term]), subterms([result.term])
    kept = before.keys() & after.keys()
    saving = (original.price - result.price) / (Prices(tf32, kept).total(original.term) or 1)
    flops_before, flops_after = (sum(map(flops, terms.keys() - kept)) for terms in (before, after))
    has_fewer_flops = flops_after < (1 - _LEAST_FLOP_SAVING) * flops_before
    return saving >= (-_LEAST_SAVING if has_fewer_flops else _LEAST_SAVING)
