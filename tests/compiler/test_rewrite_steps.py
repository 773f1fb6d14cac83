"""Every form that the search meets in a random program equals that program in float64, NaN for NaN."""

import functools
import math
import random

import pytest
import torch
import torch._inductor.lowering  # Inductor's decomposition of max pooling needs it
import torch.nn.functional as F

from burnish.compiler.rules.cones import RULES, Cone
from burnish.compiler.rules.cost import Prices
from burnish.compiler.rules.ops import Input
from burnish.compiler.rules.reading import read
from burnish.compiler.rules.search import explore
from burnish.compiler.rules.steps import STEPS
from burnish.compiler.rules.terms import evaluate, subterms
from burnish.core.precision import Tf32

from support.graphs import trace

SEEDS = 40


class Program:
    """A chain of ops with random settings. `y` is its result so far."""

    def __init__(self, seed):
        self.draw, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.tensors, self.ops = [], []

    def __call__(self, *tensors):
        y = tensors[0]
        for op, places in self.ops:
            y = op(y, *tensors[places])
        return y

    def start(self, *shape):
        self.tensors.append(torch.randn(shape, dtype=torch.float64, generator=self.generator))
        self.y = self.tensors[0]

    def then(self, op, *shapes):
        fresh = [torch.randn(shape, dtype=torch.float64, generator=self.generator) for shape in shapes]
        self.ops.append((op, slice(len(self.tensors), len(self.tensors) + len(fresh))))
        self.tensors += fresh
        self.y = op(self.y, *fresh)

    def some(self, most, *kinds):
        for _ in range(self.draw.randint(0, most)):
            self.draw.choice(kinds)(self)

    def ints(self, count, *choices):
        return [self.draw.choice(choices) for _ in range(count)]

    def dims(self):
        return self.draw.sample(range(self.y.dim()), self.draw.randint(1, self.y.dim()))

    def broadcast(self):
        return [self.draw.choice([1, size]) for size in self.y.shape]


def image(p):
    rank = p.draw.randint(1, 3)
    p.start(p.draw.randint(1, 3), p.draw.choice([2, 6]), *p.ints(rank, *[(13, 30), (9, 14), (7, 8)][rank - 1]))


def convolution(p):
    rank, channels, transposed = p.y.dim() - 2, p.y.shape[1], p.draw.random() < 0.5
    groups, each = p.draw.choice([1, 1, 2, channels]) if channels % 2 == 0 else 1, p.draw.randint(1, 3)
    stride, padding, dilation = p.ints(rank, 1, 1, 2, 3), p.ints(rank, 0, 0, 1, 2), p.ints(rank, 1, 1, 1, 2)
    taps = [p.draw.randint(1, min(4, (size + 1) // 2)) for size in p.y.shape[2:]]
    padding = [min(pad, (size - 1) // 2) for pad, size in zip(padding, p.y.shape[2:], strict=True)]
    extra = [p.draw.randrange(step) * transposed for step in stride]
    weight = (channels, each, *taps) if transposed else (groups * each, channels // groups, *taps)
    settings = stride, padding, dilation, transposed, extra, groups
    p.then(lambda y, w, b=None: torch.convolution(y, w, b, *settings), weight, *[[groups * each]] * p.draw.randrange(2))


def linear(p):
    width = p.draw.choice([2, 4, 6])
    p.then(F.linear, (width, p.y.shape[-1]), *[[width]] * p.draw.randrange(2))


def product(p):
    batch = p.draw.choice([(), p.y.shape[:-2]])
    if p.draw.random() < 0.5:
        p.then(torch.matmul, (*batch, p.y.shape[-1], p.draw.randint(1, 7)))
    else:
        p.then(lambda y, a: a @ y, (*batch, p.draw.randint(1, 7), p.y.shape[-2]))


def diagonal(p):
    batch = p.draw.choice([(), p.y.shape[:-2]])
    if p.draw.random() < 0.5:
        p.then(lambda y, d: y @ torch.diag_embed(d), (*batch, p.y.shape[-1]))
    else:
        p.then(lambda y, d: torch.diag_embed(d) @ y, (*batch, p.y.shape[-2]))


def affine(p):
    ops = [torch.add, torch.mul, torch.div, lambda y, e: e * y, lambda y, e: torch.sub(e, y, alpha=2), torch.sub]
    if p.draw.random() < 0.6:
        p.then(p.draw.choice(ops), p.broadcast())
    else:
        p.then(p.draw.choice([torch.neg, lambda y: 1 - y, lambda y: y / 3, lambda y: y * -2, lambda y: y + y]))


def batch_norm(p):
    p.then(lambda y, m, v, w, b: F.batch_norm(y, m, v.exp(), w, b), *[p.y.shape[1:2]] * 4)


def activation(p):
    p.then(p.draw.choice([torch.relu, torch.tanh, torch.sigmoid, F.hardtanh, F.gelu, F.silu, torch.abs, torch.sqrt]))


def view(p):
    first, second = p.draw.sample(range(p.y.dim()), 2)
    p.then(lambda y: y.transpose(first, second))
    if p.y.dim() > 2 and p.draw.random() < 0.5:
        p.then(lambda y: y.flatten(-2))


def reduction(p, ops=(torch.sum, torch.mean)):
    p.then(functools.partial(p.draw.choice(ops), dim=p.dims(), keepdim=True))


def pooling(p, ops=(F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)):
    if 3 <= p.y.dim() <= 5:
        kernel = [p.draw.randint(1, min(size, 4)) for size in p.y.shape[2:]]
        stride = p.draw.choice([kernel, p.ints(len(kernel), 1, 2, 3)])
        padding = [size // 2 * (p.draw.random() < 0.1) for size in kernel]
        op, ceil_mode = ops[len(kernel) - 1], p.draw.random() < 0.1
        p.then(lambda y: op(y, kernel, stride, padding, ceil_mode=ceil_mode))


def cut(p):
    dim = p.draw.randrange(p.y.dim())
    start = p.draw.randrange(p.y.shape[dim])
    index = slice(start, p.draw.randint(start + 1, p.y.shape[dim] + 1), p.draw.randint(1, 3))
    index = start - p.y.shape[dim] if p.y.dim() > 2 and p.draw.random() < 0.3 else index
    p.then(lambda y: y[(slice(None),) * dim + (index,)])


def reduced_convolution(p):
    image(p)
    convolution(p)
    p.some(1, convolution, affine, affine)
    p.some(2, affine, batch_norm, batch_norm, view)
    p.some(1, pooling, cut)
    reduction(p)


def pooled_convolution(p):
    image(p)
    convolution(p)
    p.some(1, affine, batch_norm, pooling)
    pooling(p)
    p.some(1, cut)


def summed_channels(p):
    image(p)
    convolution(p)
    p.some(2, affine, batch_norm)
    p.then(p.draw.choice([torch.mul, torch.div, lambda y, s: s * y]), (p.y.shape[1], *[1] * (p.y.dim() - 2)))
    p.then(lambda y: y.sum(1))


def sliced_convolution(p):
    image(p)
    convolution(p)
    p.some(2, activation, affine, cut)
    cut(p)


def shrunk_product(p):
    p.start(*p.ints(p.draw.randint(2, 4), 2, 3, 6))
    p.draw.choice([linear, product])(p)
    p.some(4, linear, product, affine, view, activation, cut, pooling)
    p.draw.choice([reduction, cut])(p)


def chain(p):
    p.start(*p.ints(p.draw.randint(2, 3), 2, 3, 6))
    p.draw.choice([linear, product])(p)
    p.some(3, linear, product, affine, view)
    p.draw.choice([linear, product, diagonal])(p)


def extreme(p):
    image(p)
    p.some(4, affine, activation, activation)
    if p.draw.random() < 0.5:
        pooling(p, (F.max_pool1d, F.max_pool2d, F.max_pool3d))
    else:
        p.some(1, view)
        reduction(p, (torch.amax, torch.amin))


FAMILIES = [
    reduced_convolution,
    pooled_convolution,
    summed_channels,
    sliced_convolution,
    shrunk_product,
    chain,
    extreme,
]


@functools.cache
def steps_checked(family, seed):
    program = Program(seed)
    family(program)
    module = trace(program, *program.tensors)
    with_nan = [program.tensors[0].clone(), *program.tensors[1:]]
    with_nan[0].view(-1)[program.draw.randrange(with_nan[0].numel())] = math.nan
    runs = [torch.fx.Interpreter(module, garbage_collect_values=False) for _ in range(2)]
    for run, tensors in zip(runs, (program.tensors, with_nan), strict=True):
        run.run(*tensors)
    steps = set()
    for root in module.graph.nodes:
        for cone in (Cone(root, rule, read) for rule in RULES if rule.starts_at(root) and read(root)):
            inputs = {term: node for node, term in reversed(cone.terms.items()) if isinstance(term.op, Input)}
            for result in explore(cone.term, subterms(cone.operands), Prices(Tf32.NONE)):
                steps.update(result.steps)
                for run in runs:
                    ours = evaluate(result.term, {term: run.env[node] for term, node in inputs.items()})
                    assert ours.shape == run.env[root].shape, result.steps
                    assert torch.allclose(ours, run.env[root], rtol=1e-8, atol=1e-8, equal_nan=True), result.steps
    return steps


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("family", FAMILIES)
def test_every_sequence_of_steps_keeps_the_values(family, seed):
    steps_checked(family, seed)


@pytest.mark.parametrize("step", sorted({step.__name__ for steps in STEPS.values() for step in steps}))
def test_the_programs_take_each_step_several_times(step):
    assert sum(step in steps_checked(family, seed) for family in FAMILIES for seed in range(SEEDS)) >= 3
