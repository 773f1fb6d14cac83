"""The four-bit format, and the layer that promotes experts within a budget."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import burnish
from burnish.core.cuda_graphs import keeping_garbage
from burnish.judge.timing import keep_busy
from burnish.nn import MixedExperts, mixed_experts
from burnish.ops import fused_experts, quantize_experts
from burnish.ops.mixed_experts.reference import dequantized

from support import experts, interpreter

EXPERTS, SIZE = 6, 64
FOUR_BITS, ONE_SLOT = 2 * 512 + EXPERTS * 3 * SIZE * (32 + 4), 3 * SIZE * SIZE * 4


@pytest.fixture
def weights():
    return torch.randn(EXPERTS, 2 * SIZE, SIZE) / 8, torch.randn(EXPERTS, SIZE, SIZE) / 8


def made(weights, device, slots=2, **options):
    return MixedExperts(*weights, FOUR_BITS + slots * ONE_SLOT, device=device, **{"interval": None} | options)


def use(layer, chosen, tokens=8):
    """The arguments of a call in which every token picks these experts, and its output."""
    x = torch.randn(tokens, SIZE, device=layer.places.device)
    ids = torch.tensor([chosen] * tokens, device=x.device)
    shares = torch.rand(ids.shape, device=x.device)
    return (x, shares, ids), layer(x, ids, shares)


def promoted(layer):
    return (layer.places.cpu() >= 0).nonzero().flatten().tolist()


def assert_runs(layer, weights, exact):
    """That these experts run at full precision, and all others in four bits."""
    (x, shares, ids), out = use(layer, list(range(EXPERTS)))
    rounded = [torch.stack(list(map(dequantized, *quantize_experts(each)))) for each in weights]
    for low, high in zip(rounded, weights, strict=True):
        low[exact] = high[exact]
    expected = fused_experts(x.cpu(), *rounded, shares.cpu(), ids.cpu())
    torch.testing.assert_close(out.cpu(), expected, atol=1e-4, rtol=1e-4)


def test_four_bits_keep_a_groups_peak_and_round_to_the_nearest_step():
    weights = torch.randn(2, 5, 128)
    weights[0, 0] = 0
    codes, scales = quantize_experts(weights)
    errors = (torch.stack(list(map(dequantized, codes, scales))) - weights).unflatten(2, (2, 64)).abs()
    peaks, places = weights.unflatten(2, (2, 64)).abs().max(3, keepdim=True)
    assert (errors <= peaks / 8).all() and not errors.gather(3, places).any()
    is_clipped = weights.unflatten(2, (2, 64)) / scales.mT[..., None] > 7.5
    assert ((errors <= peaks / 16 * 1.0001) | is_clipped).all()


def test_the_pool_follows_use(weights, device):
    layer = made(weights, device)
    assert_runs(layer, weights, [0, 1])
    for hot in [3, 5], [2, 5]:
        for _ in range(2):
            use(layer, hot)
            layer.rebalance(wait=True)
        assert_runs(layer, weights, hot)
    assert layer.uses.tolist() == [24, 24, 40, 40, 24, 56]


def test_an_expert_that_is_barely_hotter_does_not_move_in(weights, device):
    layer = made(weights, device, slots=1, decay=1.0)
    use(layer, [0, -1, EXPERTS], tokens=10)
    for tokens, holder in (12, 0), (1, 4):
        use(layer, [4], tokens)
        layer.rebalance(wait=True)
        assert promoted(layer) == [holder]


def test_calls_alone_rebalance_the_layer(weights, device):
    layer = made(weights, device, interval=3)
    for _ in range(2):
        use(layer, [2, 4])
    assert promoted(layer) == [0, 1]
    for _ in range(4):
        use(layer, [2, 4])
        if device == "cuda":
            torch.cuda.synchronize()
    assert promoted(layer) == [2, 4]


def test_a_half_loaded_expert_never_runs(weights, device, monkeypatch):
    layer, held = made(weights, device), []

    class Delayed(mixed_experts.Transfer):
        """Leaves weights half copied, and NaN in the rest, until the test ends it."""

        def __init__(self, pairs, device):
            self.pairs, self.is_held = pairs, pairs[0][0].is_floating_point()
            for target, source in pairs:
                target.copy_(source)
                if self.is_held:
                    target[SIZE // 2 :] = torch.nan
            held.extend([self] * self.is_held)

        def has_ended(self, wait):
            return not self.is_held

    monkeypatch.setattr(mixed_experts, "Transfer", Delayed)
    use(layer, [3, 5])
    for exact in [], [3]:
        layer.rebalance()
        assert_runs(layer, weights, exact)
        transfer = held.pop(0)
        for target, source in transfer.pairs:
            target.copy_(source)
        transfer.is_held = False
    layer.rebalance()
    assert_runs(layer, weights, [3, 5])


@pytest.mark.gpu
def test_a_slow_copy_blocks_nothing_and_waits_for_the_slots_last_reader(weights):
    layer = made(weights, "cuda")
    (x, shares, ids), before = use(layer, [0, 1], tokens=1)
    use(layer, [3, 5])
    keep_busy(0.1)
    layer.rebalance()
    torch.cuda.synchronize()  # so the counts have come, and the next call starts the copies
    keep_busy(0.3)
    out = layer(x, ids, shares)
    with torch.cuda.stream(mixed_experts._copy_stream(x.device)):
        assert not torch.cuda.current_stream().query()
    layer.rebalance()
    assert promoted(layer) == [] and torch.equal(out, before)
    layer.rebalance(wait=True)
    assert_runs(layer, weights, [3, 5])


@pytest.mark.gpu
def test_a_captured_call_counts_and_sees_promotions(weights):
    layer = made(weights, "cuda", interval=1)
    (x, shares, ids), _ = use(layer, [-1, -1])
    with keeping_garbage, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(x, ids, shares)
    ids.copy_(torch.tensor([3, 5]))
    graph.replay()
    layer.rebalance(wait=True)
    graph.replay()
    torch.testing.assert_close(out.cpu(), fused_experts(x.cpu(), *weights, shares.cpu(), ids.cpu()), atol=1e-4, rtol=0)


class Storages(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.seen.add(result.untyped_storage().data_ptr())
        return result


@pytest.mark.parametrize(("spare", "slots"), [(0, 0), (2 * ONE_SLOT - 1, 1), (2 * ONE_SLOT, 2), (99 * ONE_SLOT, 6)])
def test_the_layer_is_never_over_budget(spare, slots, weights, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
    layer = MixedExperts(*weights, FOUR_BITS + spare, device=device, interval=None)
    assert len(promoted(layer)) == slots and layer.nbytes == FOUR_BITS + slots * ONE_SLOT
    own = {each.untyped_storage().data_ptr() for each in (*layer.buffers(), *layer._hosted, layer._counts)}
    with Storages() as touched:
        layer.uses[4:].fill_(100)
        layer.rebalance(wait=True)
    if device == "cuda":
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= FOUR_BITS + spare
    assert touched.seen <= own and (not slots or 4 in promoted(layer))
    assert_runs(layer, weights, promoted(layer))


def test_the_layer_compiles_and_keeps_counting(weights, device):
    layer = made(weights, device)
    (x, shares, ids), out = use(layer, [1, 4])
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x, ids, shares), out)
    assert layer.uses.tolist() == [0, 16, 0, 0, 16, 0]


def test_the_kernel_that_counts_uses_adds_to_them(device):
    assert interpreter.call(experts.uses_after, [[0, 2], [2, 3], [-1, 2]], [5, 5, 5], device=device) == [6, 5, 8]


def test_the_layer_is_copied_moved_saved_and_loaded(weights, device):
    layer, other = made(weights, "cpu").to(device), made([-each for each in weights], device)
    use(layer, [3, 5])
    layer.rebalance()
    assert_runs(copy.deepcopy(layer), weights, [3, 5])
    other.load_state_dict(layer.state_dict())
    assert_runs(other, weights, [0, 1])
    with pytest.raises(RuntimeError, match="down_proj has shape"):
        other.load_state_dict(layer.state_dict() | {"down_proj": torch.ones(1)})


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda w1, w2: MixedExperts(w1, w2, FOUR_BITS - 1), f"the experts take {FOUR_BITS} in four bits"),
        (lambda w1, w2: MixedExperts(w1[..., :40], w2[:, :40], 2**30), "multiples of 64"),
        (lambda w1, w2: MixedExperts(w1, w2, 2**30, decay=2), "decay"),
        (lambda w1, w2: MixedExperts(w1, w2, 2**30).half(), "sized for its dtype"),
        (lambda w1, w2: burnish.ops.mixed_experts(w1[0], w1, w2, w1[0], w1[0].int()), "codes and scales"),
    ],
)
def test_what_the_mixed_experts_cannot_do_is_named(call, words, weights):
    with pytest.raises(burnish.BurnishError, match=words):
        call(*weights)
