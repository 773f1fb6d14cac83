"""The attention kernels in Gluon, at lengths that take their rings round more than once."""

import pytest

from support import interpreter, ring_on_cpu


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1, 1000, 1, 1, 128), {}),
        ((2, 291, 4, 2, 20), {"precise_tiles": 2}),
        ((1, 700, 1, 1, 64), {"causal": False}),
        ((1, 896, 1, 1, 32), {"causal": False}),
    ],
)
def test_fp8_attention_matches_the_reference(sizes, options, device):
    assert not interpreter.call(ring_on_cpu.fault, "fp8_attention", "overlapped-freely", sizes, options, device=device)


@pytest.mark.parametrize("sizes", [(1, 700, 1, 1, 128), (2, 291, 4, 2, 20), (1, 520, 1, 1, 64), (1, 5, 1, 1, 16)])
def test_block_sparse_attention_matches_the_reference(sizes, device):
    assert not interpreter.call(ring_on_cpu.fault, "block_sparse_attention", "teams", sizes, {}, device=device)
