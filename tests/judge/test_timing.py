import random
import threading
import time

import pytest
import torch

from burnish.core.cost import Cost
from burnish.core.device import Ceilings
from burnish.judge.lease import Lease
from burnish.judge.timing import LEAST_ROUNDS, Timer, is_gain, speedup

from support.graphs import HOPPER


def test_every_round_has_each_call_once_and_the_order_changes():
    order = []
    times = Timer(torch.device("cpu")).race({name: lambda name=name: order.append(name) for name in "abc"}, 0)
    rounds = ["".join(order[start : start + 3]) for start in range(6, len(order), 3)]
    assert [len(each) for each in times.values()] == [LEAST_ROUNDS] * 3
    assert all(sorted(each) == list("abc") for each in rounds) and len(set(rounds)) > 1


def test_the_interval_covers_the_true_ratio_under_drift_and_outliers():
    draw, covered = random.Random(0), 0
    for _ in range(400):
        drift = [draw.uniform(1, 2) for _ in range(25)]
        theirs, ours = ([ms * each * (1 + draw.paretovariate(2) / 50) for each in drift] for ms in (1.5, 1))
        found = speedup(theirs, ours)
        covered += found.low <= 1.5 <= found.high
        assert found.high / found.low < 1.1
    assert covered >= 0.93 * 400


def test_a_gain_must_clear_the_noise():
    assert is_gain(speedup([1.1] * 9, [1.0] * 9))
    assert not is_gain(speedup([1.1] * 6 + [0.9] * 3, [1.0] * 9))


@pytest.mark.parametrize(
    ("cost", "tf32", "ms"),
    [
        (Cost(4 * 10**9, 10**9, torch.bfloat16), False, 1),
        (Cost(1, 6 * 10**11, torch.bfloat16), False, 1),
        (Cost(1, 6 * 10**11, torch.float32), False, 3),
        (Cost(1, 6 * 10**11, torch.float32), True, 1),
    ],
)
def test_the_floor_is_the_larger_of_bytes_and_arithmetic(cost, tf32, ms):
    assert cost.floor_ms(HOPPER, Ceilings(4e12, {"half": 6e14, "fp32": 5e13}), tf32) == pytest.approx(ms)


def test_two_leases_on_one_device_take_turns():
    first, second, events = Lease(torch.device("cpu")), Lease(torch.device("cpu")), []

    def wait_for_turn():
        with second.hold():
            events.append("second")

    with first.hold(), first.hold():
        thread = threading.Thread(target=wait_for_turn)
        thread.start()
        time.sleep(0.2)
        events.append("first")
    thread.join()
    assert events == ["first", "second"] and first.held_s >= 0.2


def test_a_pause_lets_another_in_and_is_not_counted_as_held():
    first, second, events = Lease(torch.device("cpu")), Lease(torch.device("cpu")), []
    inside = threading.Event()

    def take_a_turn():
        with second.hold():
            inside.set()
            time.sleep(1)
            events.append("second")

    with first.paused():  # without a turn there is nothing to give up
        pass
    with first.hold():
        (thread := threading.Thread(target=take_a_turn)).start()
        with first.paused():
            assert inside.wait(60)
        events.append("first")
        with first.hold():  # it is the holder again, or this would wait for ever
            pass
    thread.join()
    assert events == ["second", "first"] and first.held_s < second.held_s


def test_a_brief_turn_passes_the_queue():
    lease, had_turn = Lease(torch.device("cpu")), threading.Event()

    def take_a_brief_turn():
        with Lease(torch.device("cpu")).hold(brief=True):
            had_turn.set()

    with lease.marking("gate", alone=True):  # as the first in the queue does
        (thread := threading.Thread(target=take_a_brief_turn)).start()
        assert had_turn.wait(60)
    thread.join()


@pytest.mark.gpu
def test_twice_the_work_takes_twice_the_time():
    x = torch.randn(4096, 4096, device="cuda")
    with Lease(x.device).hold():
        times = Timer(x.device).race({"once": lambda: x @ x, "twice": lambda: (x @ x, x @ x)}, 0.2, with_host=False)
    assert 1.2 < speedup(times["twice"], times["once"]).ratio < 4


def test_only_shared_turns_overlap_and_one_set_aside_blocks_nobody():
    def gets_in(shared):
        got = threading.Event()

        def take():
            with Lease(torch.device("cpu")).hold(shared):
                got.set()

        (thread := threading.Thread(target=take)).start()
        threads.append(thread)
        return got.wait(30 if is_expected else 0.3)

    lease, threads, is_expected = Lease(torch.device("cpu")), [], True
    with lease.hold(shared=True):
        assert gets_in(shared=True)
        with lease.set_aside():
            assert lease.is_set_aside() and gets_in(shared=False)
        is_expected = False
        assert not gets_in(shared=False)
    for thread in threads:
        thread.join()
