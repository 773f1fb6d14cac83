import gc
from contextlib import closing

from burnish.judge.workers import Worker, Zygote


def test_a_worker_collects_garbage_though_its_zygote_paused_that_to_import():
    with closing(Worker(Zygote(gc.get_count))) as worker:
        assert worker.call(gc.isenabled, timeout=60)
        assert worker.call(gc.get_freeze_count, timeout=60) > 0
