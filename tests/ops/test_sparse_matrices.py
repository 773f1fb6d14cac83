"""Products of sparse matrices, with SciPy as the oracle."""

import doctest
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch

import burnish
from burnish.codegen.build import build_launches
from burnish.ops import SparsePlan, gather_scatter, spgemm, spmm, spmv
from burnish.ops.ahead import META, rehearse
from burnish.ops.registration import OPS
from burnish.ops.spgemm import launch, reference
from burnish.ops.spmm import matrices
from burnish.ops.spmm.choice import FORMATS
from burnish.ops.spmm.entries import Entries
from burnish.ops.spmm.plan import layouts_of

from support import interpreter
from support.graphs import CARDS
from support.sparse_matrices import as_tensor, is_surveyed_as_tidy, planned_product, sparse_product

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .*(beta state|implicitly disabled)")
ROOT = Path(__file__).parents[2]
EYE = torch.eye(3).to_sparse()


def untidy(lengths, columns):
    """CSR with rows of these lengths. They are unsorted, repeat columns, and store zeros of both signs."""
    random, count = np.random.default_rng(0), sum(lengths)
    values = random.integers(-3, 4, count) * random.choice([-1.0, 1.0], count)
    parts = values, random.integers(columns, size=count), np.cumsum([0, *lengths])
    return scipy.sparse.csr_array(parts, shape=(len(lengths), columns))


def hubs(columns=150):
    return untidy([3, 0, 400, 1, 0, 0, 33, 32, 5, 90, *[2, 7] * 15, 200], columns)


def integers(*shape):
    """Their sums are exact in any order."""
    return np.random.default_rng(1).integers(-9, 10, shape).astype(float)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("channels", [1, 32])
def test_every_format_is_its_matrix_and_its_transpose(format, channels):
    matrix, x = hubs(), integers(150, 2)
    plan = SparsePlan(as_tensor(matrix), channels, format=format)
    assert np.array_equal(spmm(plan, torch.tensor(x)), matrix @ x)
    back = list(layouts_of(plan).values())[5:]
    (transposed,) = OPS["spmm"](torch.eye(41, dtype=torch.float64)[None], 150, *back, *[None] * 5)
    assert np.array_equal(transposed[0], matrix.T.toarray())


@pytest.mark.parametrize(("format", "columns"), [("panels-4", 70_000), ("diagonals", 150)])
def test_an_infinity_reaches_stored_zeros_and_never_padding(format, columns, device):
    matrix, x = hubs(columns), integers(columns, 3)
    x[matrix.indices[matrix.data == 0][:6]], x[0], x[-1] = np.inf, np.nan, -np.inf
    matrix.sum_duplicates()
    expected = matrix @ x
    assert np.isnan(expected).any() and np.isfinite(expected).sum() > 60
    np.testing.assert_array_equal(spmm(SparsePlan(as_tensor(matrix), format=format), torch.tensor(x)), expected)
    for planned_channels in (1, 64):
        found = interpreter.call(planned_product, matrix, x, planned_channels, format, device=device)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("matrix", "for_one", "for_many"),
    [
        (partial(matrices.banded, 3000, 8), "panels-4", "panels-4"),
        (partial(matrices.stencil, 15, 3), "diagonals", "panels-2"),
        (partial(matrices.power_law, 3000, 8), "rows", "rows"),
        (partial(matrices.blocks, 400, 8, 4), "panels-8", "panels-8"),
        (partial(matrices.blocks, 900, 3, 9), "panels-3", "panels-3"),
    ],
    ids=["banded", "stencil", "power law", "blocks", "elements"],
)
def test_the_format_follows_the_structure(matrix, for_one, for_many):
    assert [SparsePlan(matrix(), channels, backward=False).format for channels in (1, 128)] == [for_one, for_many]


def test_hubs_are_cut_and_sorting_leaves_little_padding():
    matrix = matrices.power_law(9000, 8)
    plan = SparsePlan(matrix, backward=False)
    layout, x = layouts_of(plan), torch.randn(9000)
    assert matrix.indices()[0].bincount().max() > 1000 and layout["starts"].diff().max() <= 32
    assert layout["values"].numel() < 1.05 * len(matrix.values()) and layout["offsets"].dtype == torch.int16
    torch.testing.assert_close(spmv(plan, x), matrix @ x, atol=1e-3, rtol=1e-4)


def test_even_panels_that_fill_the_card_stay_whole():
    assert layouts_of(SparsePlan(matrices.blocks(2200, 3, 14), 128, backward=False))["joins"] is None


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_every_layout_of_torch_with_batches(layout, planned, device):
    dense = torch.tensor(untidy([2, 0, 5, 1], 6).toarray(), device=device)
    matrix = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=(2, 3) if "b" in layout else None)
    matrix, x = SparsePlan(matrix) if planned else matrix, torch.tensor(integers(2, 3, 5, 6), device=device)
    assert torch.equal(spmm(matrix, x.mT), dense @ x.mT) and torch.equal(spmv(matrix, x), x @ dense.T)


@pytest.mark.parametrize(("rows", "columns", "channels"), [(0, 3, 2), (3, 0, 2), (3, 3, 0), (0, 0, 1)])
def test_empty_sides(rows, columns, channels, device):
    dense, x = torch.ones(rows, columns, device=device), torch.ones(columns, channels, device=device)
    for matrix in (dense.to_sparse(), SparsePlan(dense.to_sparse())):
        assert torch.equal(spmm(matrix, x), dense @ x)
    assert torch.equal(spgemm(dense.to_sparse(), x.to_sparse()).to_dense(), dense @ x)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_tensors_values_get_their_gradient(layout, device):
    dense = torch.tensor(untidy([2, 0, 5, 1], 6).toarray(), device=device)
    matrix = dense.to_sparse(layout=layout).requires_grad_()
    x, grad = (torch.tensor(integers(size, 3), device=device) for size in (6, 4))
    spmm(matrix, x.requires_grad_()).backward(grad)
    assert torch.equal(matrix.grad.to_dense(), grad @ x.T * (dense != 0)) and torch.equal(x.grad, dense.T @ grad)


def test_constant_weights_cost_no_gradient():
    x, edges = torch.ones(3, 2, requires_grad=True), torch.tensor([0, 2, 2])
    with torch.profiler.profile(record_shapes=True) as profile:
        gather_scatter(x, edges, edges, torch.tensor([1.0, 2.0, 3.0])).sum().backward()
    (call,) = (each for each in profile.events() if each.name == "burnish::gather_scatter_backward")
    assert call.concrete_inputs[-1] is True and x.grad[:, 0].tolist() == [1, 0, 5]


def test_a_plan_compiles_moves_with_its_model_and_shares_a_symmetric_layout(device):
    dense = matrices.power_law(40, 3).to_dense()
    model = torch.nn.ModuleDict({"plan": SparsePlan((dense := dense + dense.T).to_sparse(), 4)})
    assert layouts_of(model.plan)["values"] is layouts_of(model.plan)["back_values"] and not model.state_dict()
    model.to(device, torch.float64)
    x = torch.randn(40, 4, device=device, dtype=torch.float64, requires_grad=True)
    out = torch.compile(lambda x: spmm(model.plan, x), fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(out, dense.to(x) @ x)
    torch.testing.assert_close(torch.autograd.grad(out, x, x)[0], dense.to(x).T @ x)


@pytest.mark.parametrize("columns", [40, 300_000], ids=["one window", "two windows"])
def test_a_sparse_product_with_rows_for_every_table(columns, device):
    a, b = untidy([0, 1, 2, 9, 30, 0, 170, 1, 3, 4, 4, 2, 1200], 400), untidy([0, 31, 40, 29] * 100, columns)
    if columns == 40:  # every column is reached many times
        b = scipy.sparse.hstack([b] * 15, format="csr")
    ones = [scipy.sparse.csr_array((np.ones(each.nnz), each.indices, each.indptr), each.shape) for each in (a, b)]
    pattern = (ones[0] @ ones[1]).sorted_indices()
    expected = [pattern.indptr, pattern.indices, (a @ b).toarray()[pattern.nonzero()]]
    assert 0 in expected[2] and np.diff(pattern.indptr).max() > 512
    out = spgemm(as_tensor(a, device), as_tensor(b, device)).cpu()
    assert all(map(np.array_equal, (out.crow_indices(), out.col_indices(), out.values()), expected))
    assert all(map(np.array_equal, interpreter.call(sparse_product, a, b, device=device), expected))


def test_a_square_reads_narrow_csr_where_it_lies(device):
    a = scipy.sparse.csr_array(matrices.banded(70, 9).to_dense().sign().abs().double().numpy())
    expected = (a @ a).sorted_indices()
    found = interpreter.call(sparse_product, a, a, device=device)
    assert a.indices.dtype == np.int32 and all(
        map(np.array_equal, found, (expected.indptr, expected.indices, expected.data))
    )


@pytest.mark.parametrize(
    ("starts", "columns"),
    [
        ([0, 2, 2, 3], [1, 1, 0]), ([0, 2, 2, 3], [2, 1, 0]), ([0, 2, 2, 3], [1, 3, 0]), ([0, 2, 2, 3], [-1, 2, 0]),
        ([0, 2, 2, 3], [1, 2, 2**32]), ([0, 2, 1, 3], [0, 1, 2]), ([1, 2, 2, 3], [0, 1, 2]), ([0, 1, 2, 2], [0, 1, 2]),
        ([0, 2**30, 2, 3], [0, 1, 2]),
    ],
)  # fmt: skip
def test_the_kernels_turn_down_csr_that_is_untidy_or_invalid(starts, columns, device):
    assert interpreter.call(is_surveyed_as_tidy, starts, columns, device=device) == [False, False]
    assert interpreter.call(is_surveyed_as_tidy, [0, 2, 2, 3], [1, 2, 0], device=device) == [True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("matrix", [partial(matrices.stencil, 40, 3), partial(matrices.power_law, 20_000, 8)])
def test_a_large_square_is_the_references(matrix):
    matrix = matrix().double().cuda()
    out, entries = spgemm(csr := matrix.to_sparse_csr(), csr), Entries.of(matrix)
    torch.testing.assert_close(
        (out.crow_indices(), out.col_indices(), out.values()), reference.spgemm(entries, entries)
    )


def test_the_hungriest_kernels_fit_every_card():
    op, wide = OPS["spmm"].op, launch.Csr.of(Entries.of(as_tensor(untidy([20] * 3, 300_000))).in_order())
    plan = SparsePlan(matrices.blocks(9, 8, 30).double(), 64, format="panels-8")
    args = torch.empty(1, 72, 64, dtype=torch.float64, device=META), 72, *layouts_of(plan).values()

    def launch_all():
        rehearse(op, op.kernels[0], args)
        launch._Product(wide, wide).run(launch._COUNTING, [0, 0, 0, 1, 1], None, None)
        launch._Product(wide, wide).run(launch._FILLING, [1, 0, 0, 1, 1], wide.columns, wide.values)

    binaries = build_launches(launch_all, 90)
    assert {each.name for each in binaries} == {"multiply_pieces", "join_pieces", "hash_rows", "bitmap_rows"}
    assert not any(each.objection(card) for each in binaries for card in CARDS)


def outside():
    return torch.sparse_coo_tensor([[0, 1], [1, 3]], [1.0, 2.0], (3, 3), is_coalesced=True, check_invariants=False)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda t: spmm(t(3, 3), t(3, 1)), "spmm: matrix is dense"),
        (lambda t: spmm(hubs(), t(3, 1)), "matrix is a csr_array"),
        (lambda t: spmm(EYE, EYE), "x is sparse"),
        (lambda t: spmm(EYE, t(3)), r"x has shape \[3\], and must have \[..., columns, channels\]"),
        (lambda t: spmv(SparsePlan(EYE), t(4)), "spmv: .* with 3 columns"),
        (lambda t: spmv(SparsePlan(EYE), t(3, device="meta")), "matrix is on cpu and x on meta"),
        (lambda t: spmv(EYE.long(), t(3)), "matrix is int64"),
        (lambda t: spmv(t(3, 3).to_sparse(1), t(3)), "1 sparse dimensions"),
        (lambda t: spmv(SparsePlan(EYE, backward=False), t(3, requires_grad=True)), "backward=False"),
        (lambda t: SparsePlan(EYE.clone().requires_grad_()), "values are constants"),
        (lambda t: SparsePlan(EYE, 0), "channels is 0"),
        (lambda t: SparsePlan(EYE, format="ell"), "format is 'ell'"),
        (lambda t: SparsePlan(matrices.power_law(2000, 2), format="diagonals"), "nearly all padding"),
        (lambda t: SparsePlan(outside()), r"an entry at \(1, 3\)"),
        (lambda t: SparsePlan(torch.sparse_coo_tensor(size=(1, 2**30))), r"under 2\^30"),
        (lambda t: spgemm(EYE, outside()), "spgemm: b has an entry"),
        (lambda t: spgemm(EYE, t(2, 3).to_sparse()), "a has 3 columns and b has 2 rows"),
        (lambda t: spgemm(EYE, EYE.double()), "b is fp64"),
        (lambda t: spgemm(EYE, EYE.clone().requires_grad_()), "no backward"),
        (lambda t: gather_scatter(t(3, 2), t(4).long(), t(5).long()), r"targets has shape \[5\]"),
        (lambda t: gather_scatter(t(3, 2), t(4).long(), t(4).long(), t(4, 3)), "4 edges and 2 channels"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(burnish.BurnishError, match=words):
        call(torch.ones)


def test_the_graph_network_learns_as_with_torch(device):
    example = runpy.run_path(str(ROOT / "examples" / "gcn.py"))
    adjacency, x, labels = (each.to(device) for each in example["draw_graph"](400))
    products = partial(spmm, SparsePlan(adjacency, 64)), partial(torch.sparse.mm, adjacency)
    ours, theirs = (example["train"](each, x, labels, 20) for each in products)
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-3) and ours["accuracy"] > 0.7


def test_the_examples_run():
    for function in (spmv, spgemm):
        example = doctest.DocTestParser().get_doctest(function.__doc__, {"torch": torch, "burnish": burnish}, "", "", 0)
        assert doctest.DocTestRunner().run(example).failed == 0 < len(example.examples)
