import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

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


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_collector_is_off_until_the_last_thread_has_left_and_then_as_it_was(was_enabled, request):
    request.addfinalizer(gc.enable)
    (gc.enable if was_enabled else gc.disable)()
    with ThreadPoolExecutor(1) as other_thread, ExitStack() as theirs:
        with cuda_graphs.keeping_garbage:
            other_thread.submit(theirs.enter_context, cuda_graphs.keeping_garbage).result()
        assert not gc.isenabled()
        other_thread.submit(theirs.close).result()
    assert gc.isenabled() == was_enabled


def test_the_collector_is_on_again_after_an_error():
    with pytest.raises(ZeroDivisionError), cuda_graphs.keeping_garbage:
        divmod(1, 0)
    assert gc.isenabled()
