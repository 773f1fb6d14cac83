import gc

import pytest
import torch

from burnish.core import cuda_graphs


@pytest.mark.gpu
def test_an_old_graph_among_the_garbage_does_not_break_a_recording():
    x = torch.ones(8, device="cuda")
    with cuda_graphs.recording() as record:
        cycles = [[record(lambda: x + 1)]]
    cycles[0].append(cycles[0])

    def allocating():
        cycles.clear()
        kept = [[] for _ in range(10**6)]  # enough to start a full collection
        return x + len(kept)

    with cuda_graphs.recording() as record:
        result, replay = record(allocating)
    replay()
    assert (result == 10**6 + 1).all() and gc.isenabled()


def test_the_collector_stays_on_if_another_thread_stops_keeping_garbage_just_then(monkeypatch, request):
    def off_until_now():
        gc.enable()  # as the other thread does on its way out
        return False

    request.addfinalizer(gc.enable)
    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", off_until_now)
        with cuda_graphs.keeping_garbage():
            pass
    assert gc.isenabled()
