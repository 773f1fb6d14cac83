"""What is particular to the sparse and low-precision attention ops."""

import random

import pytest
import torch
import torch.nn.functional as F

import burnish
from burnish import ops
from burnish.ops.block_sparse_attention.reference import tile_peaks
from burnish.ops.registration import OPS

from support import interpreter, sparse
from support.whole_card import whole_card


def heads(tokens, count, kv_count, dim=8):
    return [torch.randn(1, tokens, each, dim, dtype=torch.float64) for each in (count, kv_count, kv_count)]


def masked(q, k, v, mask):
    """PyTorch's attention, in the ops' layout."""
    by_head = (each.transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(1, 2)


def test_sparse_attention_is_attention_to_the_listed_pages():
    q, k, v = heads(10, 4, 2)
    out = ops.sparse_attention(q[:, 7:], k, v, torch.tensor([2, -1, 0, 3]).expand(1, 3, 1, 4), page_size=4, causal=True)
    mask = torch.ones(10, 10).tril().bool()[7:] & (torch.arange(10) // 4 != 1)
    torch.testing.assert_close(out, masked(q[:, 7:], k, v, mask))


def test_a_tail_keeps_only_what_an_adjacent_query_lists():
    q, k, v = heads(9, 1, 1)
    lists = torch.tensor([[0, 1, 2], [3, 2, 4], [5, 3, 1]]).view(1, 3, 1, 3)
    kept = torch.tensor([[0, -1, 2], [3, 2, -1], [5, 3, -1]]).view(1, 3, 1, 3)
    assert torch.equal(
        ops.sparse_attention(q[:, :3], k, v, lists, drop_tail=2), ops.sparse_attention(q[:, :3], k, v, kept)
    )


def test_a_token_counts_as_often_as_it_is_listed_and_no_other_is_read():
    v = torch.tensor([3.0, 6.0, torch.nan]).view(1, 3, 1, 1)
    indices = torch.tensor([[0, 1, 1], [-1, 3, -7]]).view(1, 2, 1, 3)
    out, lse = ops.sparse_attention(torch.zeros(1, 2, 1, 1), v, v, indices, return_lse=True)
    assert out.flatten().tolist() == pytest.approx([5, 0]) and lse.exp().flatten().tolist() == pytest.approx([3, 0])


def test_similar_queries_form_teams_and_unlike_ones_do_not(device):
    """Even queries draw from one pool of pages and odd ones from another. Those from 32 on have nothing in common."""
    draws, length = random.Random(0), 24 if device == "cpu" else 1500
    pools = [(query % 2 if query < 32 else query) * 2 * length for query in range(64)]
    lists = [draws.sample(range(pool, pool + length * 9 // 8), length) for pool in pools]
    teams = interpreter.call(sparse.teams_of, [[[each] for each in lists]], 128 * length, 8, device=device)
    assert sorted(query for members, _ in teams for query in members) == list(range(64))
    shared = [(members, union) for members, union in teams if union is not None]
    assert len(shared) == 4
    for members, union in shared:
        assert len({pools[query] for query in members}) == 1 and len(dict(union)) == len(union)
        for bit, query in enumerate(members):
            assert {page for page, bits in union if bits >> bit & 1} == set(lists[query])


@pytest.mark.parametrize(("page_size", "fp8"), [(1, False), (64, True)])
def test_teams_and_lone_queries_meet_in_one_call(page_size, fp8, device):
    fault, shared, alone = interpreter.call(sparse.shared_fault, page_size, fp8, device=device)
    assert not fault and shared and alone


def test_native_sparse_attention_is_its_three_branches():
    (q, k, v), gates, tokens = heads(22, 3, 1), torch.rand(3, 1, 22, 3, dtype=torch.float64), torch.arange(22)
    blocks = ops.select_blocks(q, k, 4, block_size=4)
    age = tokens[:, None] - tokens
    is_listed = (blocks[0, :, 0, :, None] == tokens // 4).any(1)
    k_means, v_means = (each[:, :20].unflatten(1, (5, 4)).mean(2) for each in (k, v))
    branches = [
        masked(q, k_means, v_means, age[:, 3::4] >= 0),
        masked(q, k, v, is_listed & (age >= 0)),
        masked(q, k, v, (age >= 0) & (age < 5)),
    ]
    out = ops.native_sparse_attention(q, k, v, blocks, *gates, block_size=4, window_size=5)
    torch.testing.assert_close(out, (gates[..., None] * torch.stack(branches)).sum(0))
    likeliest = (q[0, 21] @ k_means[0, :, 0].T / 8**0.5).softmax(1).sum(0)[1:4].argmax() + 1
    assert blocks[0, 21, 0].tolist() == [0, likeliest, 4, 5]


def test_the_key_major_order_takes_long_inputs_in_runs(device):
    assert not interpreter.call(sparse.fault_in_runs, device=device)


def test_the_selection_takes_long_inputs_in_runs(device):
    assert interpreter.call(sparse.selections_differ, device=device) == 0


@pytest.mark.parametrize(
    ("name", "case"),
    [("sparse_attention", "fp8_decoding"), ("block_sparse_attention", "odd"), ("fp8_attention", "odd")],
)
def test_the_form_for_older_cards_matches_the_reference(name, case):
    assert not interpreter.call(sparse.fault_as_on_ampere, name, case, device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "case"),
    [("sparse_attention", "fp8_decoding"), ("int4_attention", "strided"), ("fp8_attention", "strided")],
)
@whole_card()
def test_one_sequence_may_span_more_than_two_billion_elements(name, case):
    assert not sparse.fault_far_apart(name, case, 1, "cuda")


def test_thresholds_of_minus_infinity_give_dense_attention():
    q, k, v = heads(300, 2, 1)
    out = ops.block_sparse_attention(q, k, v, torch.full((2, 1), -torch.inf))
    torch.testing.assert_close(out, masked(q, k, v, torch.ones(300, 300).tril().bool()))


def test_calibration_keeps_the_asked_number_of_tiles_on_its_sample():
    q, k, v = heads(500, 2, 1)
    thresholds = ops.calibrate_thresholds([(q, k), (q[:, :128], k[:, :128])], keep=3)
    peaks = tile_peaks(q[0].transpose(0, 1) @ k[0, :, 0].T / 8**0.5)
    is_earlier = torch.arange(8) < 2 * torch.arange(4)[:, None]
    is_kept = peaks >= thresholds[..., None]
    assert (is_kept & is_earlier).sum(2).tolist() == [[0, 2, 3, 3]] * 2
    mask = (is_kept | ~is_earlier).repeat_interleave(128, 1).repeat_interleave(64, 2)[:, :500, :500].tril()
    torch.testing.assert_close(ops.block_sparse_attention(q, k, v, thresholds), masked(q, k, v, mask))


def test_the_fp8_kernel_loses_no_more_than_its_reference(device):
    """On a GPU the sequence is long enough to show a sum that drops small terms."""
    tokens = 384 if device == "cpu" else 32768
    (near, far), (_, far_of_reference) = interpreter.call(sparse.fp8_errors, tokens, device=device)
    assert near < 5e-4 and far < far_of_reference + 4e-3


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("mx_quantize", torch.float32, ["mxfp8"]),
        ("mx_quantize", torch.bfloat16, ["mxfp4"]),
        ("int4_quantize", torch.float16, []),
    ],
)
def test_codes_equal_the_references_bit_for_bit(name, dtype, options, device):
    assert interpreter.call(sparse.encodes_as_the_reference, name, dtype, options, device=device)


def test_mxfp8_is_pytorchs_e4m3_and_e8m0():
    x = torch.randn(50, 64) * torch.logspace(-20, 20, 50)[:, None]
    codes, scales = ops.mx_quantize(x)
    factors = scales.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)
    scaled = x / factors
    assert torch.equal(codes, scaled.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8))
    assert (scaled.abs().view(-1, 32).amax(1).log2().floor() == 8).all()
    assert torch.equal(ops.mx_dequantize(codes, scales), codes.view(torch.float8_e4m3fn).float() * factors)


def test_mxfp4_rounds_ties_to_even_and_saturates():
    x = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, -3.5, 5, -7.9]).repeat(2, 4)
    x[1, 0] = torch.inf
    values = ops.mx_dequantize(*ops.mx_quantize(x, "mxfp4"))
    assert values[0, :8].tolist() == [0, 1, 1, 2, 2, -4, 4, -6] and values[1].isnan().all()


def test_int4_attention_is_near_that_over_the_unpacked_cache():
    q, k, v = heads(40, 4, 2, 32)
    out = ops.int4_attention(q[:, 38:], *ops.int4_quantize(k), *ops.int4_quantize(v))
    exact = masked(q[:, 38:], k, v, torch.ones(40, 40).tril().bool()[38:])
    assert 0.05 < (out - exact).norm() / exact.norm() < 0.2


def test_the_kernel_is_chosen_by_shapes():
    def chosen(name, *shape, kv_heads):
        q = torch.empty(shape, device="meta")
        return OPS[name].op.choose(q, q[:, :, :kv_heads]).name

    assert chosen("sparse_attention", 1, 4096, 16, 64, kv_heads=1) == "shared"
    assert chosen("sparse_attention", 4096, 1, 16, 64, kv_heads=1) == "one-query"
    assert chosen("native_sparse_attention", 1, 4096, 6, 64, kv_heads=2) == "key-major"


def t(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


Q, K, LISTS = t(1, 5, 4, 8), t(1, 5, 2, 8), t(1, 5, 2, 3, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ops.sparse_attention(Q, t(1, 5, 3, 8), t(1, 5, 3, 8), LISTS), "3 heads, which do not divide"),
        (lambda: ops.sparse_attention(Q, K, K, LISTS.float()), "indices is fp32"),
        (lambda: ops.sparse_attention(Q, K, K, LISTS[:, :4]), r"here \[1, 5, 2, 3\]"),
        (lambda: ops.sparse_attention(Q, K, K.half(), LISTS), "v is fp16"),
        (lambda: ops.sparse_attention(Q, K, K, LISTS, k_scale=t(5)), "must broadcast"),
        (lambda: ops.sparse_attention(Q, K, K, LISTS, scale=-1.0), "must be positive"),
        (lambda: ops.sparse_attention(Q, K, K, LISTS, page_size=0), "page_size is 0"),
        (lambda: ops.native_sparse_attention(Q, K, K, LISTS, window_size=4), "if g_swa is given"),
        (lambda: ops.native_sparse_attention(Q, K, K, LISTS, t(1, 5, 2)), "g_cmp has shape"),
        (lambda: ops.select_blocks(Q, K, 2), "at least 3"),
        (lambda: ops.block_sparse_attention(Q, K, K, t(2, 1)), "with 4 heads"),
        (lambda: ops.calibrate_thresholds([], 2), "at least one sample"),
        (lambda: ops.calibrate_thresholds([(Q, K), (K, K)], 2), "not of one layer"),
        (lambda: ops.fp8_attention(Q, K[:, :4], K[:, :4]), "k has shape"),
        (lambda: ops.fp8_attention(Q, K, K, format="mxfp4"), "multiple of 32"),
        (lambda: ops.mx_quantize(t(32), "nvfp4"), "format is 'nvfp4'"),
        (lambda: ops.mx_dequantize(t(8).byte(), t(1).byte()), "32 or 16 bytes"),
        (lambda: ops.int4_quantize(t(3)), "must be even"),
        (lambda: ops.int4_attention(Q, K, K, K, K), "k is fp32"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(burnish.BurnishError, match=words):
        call()
