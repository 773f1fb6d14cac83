"""`--ray` on a real cluster with two workers, of which one is killed in the middle of its work."""

import json
import time
from collections import Counter

import psutil
import pytest

from burnish.batch import results
from burnish.store.journal import Journal

from support import ray_cluster

PROBLEM = """\
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return x + x
def get_inputs(): return [torch.randn(64)]
"""
# Each notes that it was loaded. The first of all then hangs.
SOLUTION = """\
import os, pathlib, time
log, line = pathlib.Path({log!r}), f"{number} {{os.getpid()}}\\n"
with log.open("a") as file:
    file.write(line)
while log.read_text().startswith(line):
    time.sleep(0.1)
class ModelNew(Model):
    def forward(self, x):
        return x * {factor}
"""
FACTORS = (2, 3, 2.0)


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster.running() as running:
        yield running


@pytest.fixture
def solutions(tree, tmp_path):
    log = str(tmp_path / "log")
    texts = [SOLUTION.format(log=log, number=number, factor=factor) for number, factor in enumerate(FACTORS)]
    files = {f"solutions/double/{number}.py": text for number, text in enumerate(texts)}
    tree({"set/double.py": PROBLEM, "log": "", **files})
    return list(files)


def survive_a_loss(cluster, folder, *arguments):
    """The command's JSON, and how often each solution was begun, but for the time that was cut short."""

    def begun():
        return [list(map(int, line.split())) for line in (folder / "log").read_text().splitlines()]

    options, deadline = ["--device=cpu", f"--ray={cluster.address}", "--jobs=2", "--json"], time.monotonic() + 600
    with cluster.python("-m", "burnish", *arguments, *options, cwd=folder) as command:
        while len(begun()) < 2:  # so both workers are at work
            assert command.poll() is None, command.communicate()
            assert time.monotonic() < deadline
            time.sleep(0.1)
        hanging = psutil.Process(begun()[0][1])
        cluster.worker_above(hanging.pid).kill()
        output, errors = command.communicate(timeout=600)
    assert command.returncode == 0 and "was lost" in errors and "1 left" in errors, errors
    assert not hanging.is_running()
    return json.loads(output), Counter(number for number, _ in begun()[1:])


def test_a_bench_that_loses_a_worker_has_every_row_once(cluster, solutions, tmp_path):
    _, begun = survive_a_loss(cluster, tmp_path, "bench", "set", "--candidates", "solutions", "--out", "rows.jsonl")
    rows = sorted((row["candidate"], row["status"]) for row in results.read(tmp_path / "rows.jsonl"))
    assert rows == [("double/0.py", "accepted"), ("double/1.py", "rejected"), ("double/2.py", "accepted")]
    assert begun == {0: 1, 1: 1, 2: 1}


def test_a_search_that_loses_a_worker_has_every_trial_once(cluster, solutions, tmp_path, home):
    starts = [f"--start={name}" for name in solutions]
    found, begun = survive_a_loss(cluster, tmp_path, "search", "set/double.py", *starts, "--trials=3", "--near-floor=0")
    trials = Journal().trials(found["run"])
    assert [trial.status for trial in trials] == ["accepted", "rejected", "accepted"]
    assert begun == {trial.number: 1 + trial.confirmed for trial in trials}
    assert f"set/double.py {home}/source/" in Journal().report(found["run"], 1)["diagnosis"]["replay"]


SEATS = """
import os, sys, time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
import pytest
from burnish import BurnishError
from burnish.batch.cluster import Cluster, Order, connected, joined
from burnish.judge.workers import WorkerError

address = sys.argv[1]
for given, device, cause in [
    ("local", "cpu", "HOST:PORT"), (f"ray://{address}", "cpu", "HOST:PORT"), ("", "cpu", "HOST:PORT"),
    ("127.0.0.1:9", "cpu", "No Ray cluster answers"), (address, "cuda:1", "assigns the GPUs"),
]:
    with pytest.raises(BurnishError, match=cause), joined(Order(given, device, []), dict, 1, True, print):
        pass

GPU = "__import__('time').sleep(0.5) or __import__('os').environ['CUDA_VISIBLE_DEVICES']"
STORE = "{'store': __import__('os').environ['BURNISH_HOME']}"
with connected(address) as ray:
    with closing(Cluster(ray, dict, False, print)) as cluster, ThreadPoolExecutor(2) as threads:
        cluster.take_seats(dict, "GPU", 1)
        while len(gpus := set(threads.map(lambda _: cluster.call(eval, GPU, timeout=60), range(2)))) < 2:
            pass
        assert (cluster.width, gpus) == (2, {"0", "1"})
        for function, argument, limit, cause in [(os._exit, 3, 60, "status 3"), (time.sleep, 60, 0.1, "not finish")]:
            with pytest.raises(WorkerError, match=cause):
                cluster.call(function, argument, timeout=limit)
        assert cluster.call(os.getpid, timeout=60) != cluster.call(os.getpid, timeout=60)
    with closing(Cluster(ray, partial(eval, STORE), True, print)) as cluster:
        with pytest.raises(BurnishError, match="no worker left.*left out: its store is .*store, and here"):
            cluster.take_seats(dict, "CPU", 1)
"""


def test_each_gpu_has_a_worker_that_survives_its_calls_and_bad_input_is_named(cluster):
    with cluster.python("-c", SEATS, cluster.address) as script:
        errors = script.communicate(timeout=300)[1]
    assert script.returncode == 0, errors
