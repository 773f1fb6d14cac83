"""The stored formats, against bitsandbytes and against words written out in full."""

import pytest
import torch

import burnish
from burnish.ops import int4_linear, nf4_dequantize, nf4_linear
from burnish.ops.registration import OPS
from burnish.ops.trial import Trial

from support import four_bit, interpreter

CPU = torch.device("cpu")


def words(*values):
    return torch.tensor(values).to(torch.int32)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("shape", "blocksize", "dtype"),
    [((130, 256), 64, torch.bfloat16), ((67, 131), 32, torch.float16), ((300, 130), 128, torch.float32)],
)
def test_nf4_weights_are_those_of_bitsandbytes(shape, blocksize, dtype, nested, device):
    functional = pytest.importorskip("bitsandbytes.functional")
    original = torch.randn(shape, dtype=dtype, device=device)
    with torch.compiler.set_stance("force_eager"):
        weight, state = functional.quantize_4bit(original, None, None, blocksize, nested, "nf4")
        theirs = functional.dequantize_4bit(weight, state)
    stored = {"blocksize": blocksize}
    if nested:
        stored |= {"nested_absmax": state.state2.absmax, "nested_quant_map": state.state2.code}
        stored["nested_offset"] = state.offset
    ours = nf4_dequantize(weight, state.absmax, shape, dtype=dtype, **stored)
    assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


@pytest.mark.parametrize("case", ["odd", "nested", "tiny"])
def test_the_nf4_kernel_gives_the_references_bits(case, device):
    assert interpreter.call(four_bit.equals_the_reference, "nf4_dequantize", case, device=device)


@pytest.mark.parametrize(("name", "case"), [("nf4_dequantize", "nested"), ("nf4_linear", "odd")])
def test_bitsandbytes_as_a_peer_computes_the_same(name, case, device):
    op = OPS[name].op
    pytest.importorskip(op.peers[0].package)
    with torch.compiler.set_stance("force_eager"):
        assert not Trial(op, op.arguments(case, torch.device(device))).check(op.peers[0].load(), True).fault


def test_gptq_stores_zero_points_less_one():
    qweight, scales = words(0xFEDCBA98).expand(1, 8), torch.ones(1, 8)
    expected = torch.arange(8.0, 16)[:, None] - torch.arange(8.0)
    assert torch.equal(int4_linear(torch.eye(8), qweight, words([0x76543210]), scales, format="gptq_v2"), expected)
    # The first zero point is 0, so subtracting one borrowed from its neighbour.
    assert torch.equal(int4_linear(torch.eye(8), qweight, words([0x76543210 - 0x11111111]), scales), expected)


def test_awq_interleaves_its_columns():
    found = int4_linear(torch.ones(1), words([0x75316420]), words([0x00010000]), torch.ones(1, 8), format="awq")
    assert found.tolist() == [0, 1 - 1, 2, 3, 4, 5, 6, 7]


def test_g_idx_names_each_inputs_group():
    qweight, qzeros = words(0x11111111).expand(1, 8), words([0], [0])
    scales, g_idx = torch.tensor([[2.0], [3.0]]).expand(2, 8), words(1, 0, 0, 1, 2, -1, 1, 0)
    found = int4_linear(torch.eye(8), qweight, qzeros, scales, g_idx, format="gptq_v2", group_size=4)
    assert found[:, 0].tolist() == [3, 2, 2, 3, 0, 0, 3, 2]


def test_a_shorter_ring_reads_awq(device):
    assert not interpreter.call(four_bit.fault, "int4_linear", "strided", "teams-3-stages", device=device)


@pytest.mark.parametrize("sizes", [(9, 8192 + 128, 32, "gptq"), (2, 256, 288, "awq", 64, torch.float16)])
def test_int4_slices_sum_alike_in_blocks_of_any_shape(sizes, device):
    assert interpreter.call(four_bit.fault_and_invariance, sizes, device=device) == (None, True)


@pytest.mark.parametrize("name", ["int4_linear", "nf4_linear"])
def test_a_row_ignores_its_batch(name, device):
    assert interpreter.call(four_bit.a_row_ignores_its_batch, name, device=device)


def test_an_output_can_change_in_place(device):
    assert interpreter.call(four_bit.an_output_can_change_in_place, device=device)


@pytest.mark.parametrize(
    ("name", "changed", "message"),
    [
        ("int4_linear", {"format": "awq"}, r"awq's \[inputs, outputs / 8\]"),
        ("int4_linear", {"format": "marlin"}, "format is 'marlin'"),
        ("int4_linear", {"group_size": 64}, "group_size 64"),
        ("int4_linear", {"group_size": 0}, "must be positive"),
        ("int4_linear", {"g_idx": words(0)}, "g_idx has shape"),
        ("int4_linear", {"bias": torch.ones(72)}, "bias is"),
        ("nf4_linear", {"out_features": 68}, r"do not make shape \[68, 1344\]"),
        ("nf4_linear", {"blocksize": 128}, "a scale for every 128"),
        ("nf4_linear", {"blocksize": 48}, "power of two"),
        ("nf4_linear", {"nested_offset": None}, "Double quantization"),
        ("nf4_dequantize", {"shape": [-1, 100]}, "do not make shape"),
        ("nf4_dequantize", {"dtype": torch.int8}, "dtype is"),
    ],
)
def test_bad_arguments_are_named(name, changed, message):
    op = OPS[name].op
    with pytest.raises(burnish.BurnishError, match=message):
        getattr(burnish.ops, name)(**op.named(op.arguments("odd", CPU)) | changed)


def test_layers_without_inputs_give_their_bias():
    x, bias, none = torch.ones(2, 0), torch.arange(8.0), torch.ones(0, 8)
    assert torch.equal(nf4_linear(x, none.byte(), none[:, 0], 8, bias=bias), bias.expand(2, 8))
    assert torch.equal(int4_linear(x, none.int(), none[:, :1].int(), none, bias=bias), bias.expand(2, 8))
