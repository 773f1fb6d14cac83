"""Loops around Burnish's own CUDA graphs. On a CPU a replay calls again, into the same memory."""

import copy
import gc
import os
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from burnish.compiler import variants
from burnish.compiler.dropin import dropin
from burnish.compiler.recordings import StepReplay
from burnish.compiler.replays import Replay
from burnish.core import cuda_graphs
from burnish.core.nouns import Plan
from burnish.judge.workload import Workload

RUNS = 500


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 4)
        self.shift, self.twin = nn.Parameter(torch.zeros(5, 4)), nn.Parameter(torch.zeros(5, 4))

    def forward(self, x):
        y = self.second(self.first(x).tanh()) + self.shift + self.twin
        return y.square().mean(), y, y.argmax(1)


@pytest.fixture
def replays(device, monkeypatch):
    """A list that grows with each."""
    found, recording = [], cuda_graphs.recording

    def record_on_a_cpu(call):
        def replay():
            for kept, new in zip(results, call(), strict=True):
                if kept is not None:
                    kept.data.copy_(new)

        results = call()
        return results, replay

    @contextmanager
    def counting():
        def record(call):
            results, replay = inner(call)
            return results, lambda: found.append(replay())

        if device == "cpu":
            inner = record_on_a_cpu
            yield record
        else:
            with recording() as inner:
                yield record

    monkeypatch.setattr(cuda_graphs, "recording", counting)
    if device == "cpu":
        monkeypatch.setattr(variants, "can_record", lambda module: True)
    return found


def recorded(model, *args):
    fast = dropin(model, variants.Variant(model, Plan(), cuda_graphs=True).forward)
    for _ in range(2):
        fast(*args)[0].backward()
        model.zero_grad()
    return fast


def plain_steps(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for x in batches:
        losses.append(model(x)[0])
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return losses, model.state_dict()


def accumulating(model, batches):
    for x in batches:
        (model(x)[1].sum() * 0.5).backward()
    return [each.grad for each in model.parameters()]


def changing_losses(model, batches):
    for x, used in zip(batches, (0, 1, 0, 0), strict=True):
        model(x)[used].sum().backward()
    return [each.grad for each in model.parameters()]


def keeping_gradients(model, batches):
    kept = []
    for x in batches:
        model(x)[0].backward()
        kept.append(model.first.weight.grad)
        model.zero_grad()
    return kept


def with_autograd_grad(model, batches):
    return [torch.autograd.grad(model(x)[0], list(model.parameters())) for x in batches]


def two_forwards_first(model, batches):
    losses = [model(x)[0] for x in batches]
    for loss in losses:
        loss.backward()
    return losses, [each.grad for each in model.parameters()]


def dropping_a_forward(model, batches):
    model(batches[0])
    return accumulating(model, batches[1:])


def in_a_checkpoint(model, batches):
    for x in batches:
        checkpoint(model, x, use_reentrant=False)[0].backward()
    return [each.grad for each in model.parameters()]


def moving_weights(model, batches):
    model.first.weight.data = model.first.weight.data * 2
    return accumulating(model, batches)


LOOPS = {
    plain_steps: (8, None),
    accumulating: (8, None),
    changing_losses: (8, None),
    keeping_gradients: (2, "gradients are still in use"),
    with_autograd_grad: (2, "gradients are still in use"),
    two_forwards_first: (2, "backward is still to come"),
    dropping_a_forward: (7, None),
    in_a_checkpoint: (0, "inside a checkpoint"),
    moving_weights: (6, "weights have moved"),
}
"""With the replays that four batches get, one for a forward and one for a backward, and why the others get none."""


@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
def test_a_loop_gets_what_eager_gives(loop, device, replays):
    plain, batches = Net().to(device), torch.randn(4, 5, 8, device=device).unbind()
    fast = recorded(copy.deepcopy(plain), batches[0])
    assert len(replays) == 2
    with cuda_graphs.on_trial() as obstacles:
        found = loop(fast, batches)
    torch.testing.assert_close(found, loop(plain, batches))
    count, obstacle = LOOPS[loop]
    assert len(replays) - 2 == count
    assert obstacle in obstacles[0] if obstacle else not obstacles


@pytest.mark.gpu
def test_every_run_of_a_workload_replays_also_where_its_thread_shares_a_core_with_autograds():
    model, x = Net().cuda(), torch.randn(5, 8, device="cuda")
    fast, cores = recorded(model, x), os.sched_getaffinity(0)
    threads = [int(each.name) for each in Path("/proc/self/task").iterdir()]
    with Workload(model, (x,), {}, train=True) as workload, variants._counting_replays() as replays:
        try:
            confine(threads, {min(cores)})
            for _ in range(RUNS):
                workload.run(fast)
                workload.reset()
        finally:
            confine(threads, cores)
    assert len(replays) == 2 * RUNS


def confine(threads, cores):
    for thread in threads:
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cores)


def test_an_input_gets_its_gradient_and_may_be_broadcast(device, replays):
    plain, rows = Net().to(device), torch.randn(3, 8, device=device, requires_grad=True)
    fast = recorded(copy.deepcopy(plain), rows[0].expand(5, 8))
    found = [torch.autograd.grad(each(rows[1].expand(5, 8))[0], rows) for each in (fast, plain)]
    torch.testing.assert_close(*found)
    assert len(replays) == 4


def test_a_second_backward_and_a_changed_weight_are_errors(device, replays):
    x = torch.randn(5, 8, device=device)
    fast = recorded(Net().to(device), x)
    (loss := fast(x)[0]).backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="once for each forward"):
        loss.backward()
    loss = fast(x)[0]
    with torch.no_grad():
        fast.second.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_graph_that_changes_its_input_is_never_recorded(device, replays):
    class Counting(Net):
        def forward(self, x, count):
            count.add_(1)
            return super().forward(x)

    count = torch.zeros((), device=device)
    recorded(Counting().to(device), torch.randn(5, 8, device=device), count)
    assert not replays and count == 2


@pytest.mark.gpu
def test_replays_draw_anew_and_keep_running_statistics():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(64)

        def forward(self, x):
            y = nn.functional.dropout(self.norm(x).exp())
            return y.sum(), y

    x, plain = torch.randn(32, 64, device="cuda"), Noisy().cuda()
    fast, masks = recorded(copy.deepcopy(plain), x), []
    with variants._counting_replays() as replays:
        for _ in range(2):
            loss, y = fast(x)
            torch.testing.assert_close(torch.autograd.grad(loss, fast.norm.bias)[0], y.sum(0))
            masks.append(y == 0)
    for _ in range(4):
        plain(x)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    assert len(replays) == 4 and not torch.equal(*masks)


@pytest.mark.gpu
def test_an_op_that_waits_for_the_host_is_never_recorded_and_does_no_harm():
    @torch.library.custom_op("burnish_tests::peak", mutates_args=())
    def peak(x: torch.Tensor) -> torch.Tensor:
        return torch.full_like(x, x.abs().max().item())

    peak.register_fake(torch.empty_like)

    class Waiting(Net):
        def forward(self, x):
            return super().forward(x / peak(x))

    plain, x = Waiting().cuda(), torch.randn(5, 8, device="cuda")
    with variants._counting_replays() as replays, cuda_graphs.on_trial() as obstacles:
        fast = recorded(copy.deepcopy(plain), x)
    batches = torch.randn(2, 5, 8, device="cuda").unbind()
    torch.testing.assert_close(accumulating(fast, batches), accumulating(plain, batches))
    assert not replays and "synchronizing" in obstacles[-1]


def new_cache(device):
    torch._dynamo.mark_static_address(cache := torch.zeros(6, 4, device=device))
    return cache


def step(cache, position, row):
    return [cache.index_copy_(0, position, row.exp()).sum(0)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_cache_gets_a_recording_from_its_second_step_on(mode, device, replays):
    replay, caches, expected = StepReplay(step), [new_cache(device) for _ in range(2)], torch.zeros(2, 6, 4)
    with mode():
        for position in torch.arange(4, device=device)[:, None]:
            for cache, own in zip(caches, expected, strict=True):
                row = torch.randn(1, 4, device=device)
                (found,) = replay(cache, position, row)
                torch.testing.assert_close([found.cpu()], step(own, position.cpu(), row.cpu()))
    torch.testing.assert_close(torch.stack(caches).cpu(), expected)
    assert len(replays) == 6


@pytest.mark.parametrize("function", [lambda cache, x: [x.add_(1) * 2], lambda cache, x: [cache[0]]])
def test_a_step_that_changes_or_returns_an_input_is_never_recorded(function, device, replays):
    replay, cache, x, expected = StepReplay(function), new_cache(device), *torch.zeros(2, 4, device=device)
    for _ in range(3):
        torch.testing.assert_close(replay(cache, x), function(cache, expected))
    assert not replays and torch.equal(x, expected)


@pytest.mark.parametrize("is_collecting", [True, False])
def test_no_garbage_is_collected_while_inductor_may_record(is_collecting, request):
    def failing_graph():
        raise RuntimeError(f"collecting: {gc.isenabled()}")

    request.addfinalizer(gc.enable)
    (gc.enable if is_collecting else gc.disable)()
    with pytest.raises(RuntimeError, match="collecting: False"):
        Replay(torch.fx.symbolic_trace(lambda x: (x + 1,)))(failing_graph, ())
    assert gc.isenabled() is is_collecting
