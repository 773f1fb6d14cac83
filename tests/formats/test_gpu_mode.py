import pickle
import sys

import pytest
import torch

from burnish.batch.single import choose
from burnish.core.errors import BurnishError
from burnish.core.task import MissingToolError
from burnish.formats import tasks

CPU = torch.device("cpu")
FILES = """\
files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "task.py", "source": "task.py"}
  - {"name": "utils.py", "source": "../common.py"}
  - {"name": "reference.py", "source": "reference.py"}
  - {"name": "eval.py", "source": "../not_copied.py"}
lang: "py"
"""
TESTS = 'tests:\n  - {"size": 3, "seed": 1}\n  - {"size": 8, "seed": 2}\n'
BENCHMARKS = 'benchmarks:\n  - {"size": 64, "seed": 3}\n  - {"size": 8, "seed": 4}\n'
REFERENCE = """\
import torch
from task import Settings
from utils import FACTOR
def generate_input(size, seed):
    generator = torch.Generator(device="cuda")
    generator.manual_seed(seed)
    return torch.randn(size, device="cuda", generator=generator), torch.empty(size).cuda(), Settings()
def ref_kernel(data):
    x, out, _ = data
    out[...] = x * torch.tensor(FACTOR, device="cuda")
    return out
"""


@pytest.fixture
def folder(write):
    write("set/common.py", "FACTOR = 3.0")
    write("set/scale/task.py", "class Settings: pass")
    write("set/scale/reference.py", REFERENCE)
    return write("set/scale/task.yml", FILES + TESTS + BENCHMARKS).parent


def test_each_entry_is_a_case_and_only_benchmarks_are_timed(folder, write):
    found = tasks(folder)
    cases = [("size=3", False), ("size=8#2", False), ("size=64", True), ("size=8", True)]
    assert [(task.case, task.timed) for task in found] == cases
    assert set(pickle.loads(pickle.dumps(found))) == set(tasks(folder / "task.yml"))
    assert {(task.group, task.writes_count) for task in found} == {("set", False)}
    assert all(task.timed for task in tasks(write("set/scale/task.yml", FILES + TESTS)))


def test_optimize_takes_the_named_case_or_the_largest(folder):
    assert [choose(tasks(folder), case).case for case in (None, "size=3")] == ["size=64", "size=3"]
    with pytest.raises(BurnishError, match="Name one of these: size=3 size=8#2"):
        choose(tasks(folder), "size=9")


def test_the_data_follows_the_seed_and_its_buffer_is_neither_garbage_nor_zero(folder, device):
    (first,), (again,), (other,) = (tasks(folder)[2].inputs(torch.device(device), seed) for seed in (5, 5, 6))
    assert first[0].shape == (64,) and first[0].device.type == device
    assert first[0].equal(again[0]) and not first[0].equal(other[0])
    assert first[1].equal(again[1]) and ((first[1] > 0) & (first[1] < 2)).all()


def test_a_submission_elsewhere_shares_the_tasks_modules(folder, write, device):
    write("mine/utils.py", "FACTOR = 0.0")
    write("mine/mul.py", "from utils import FACTOR\ndef mul(x): return x * FACTOR")
    text = """from task import Settings
from mul import mul
def custom_kernel(data):
    assert isinstance(data[2], Settings)
    return mul(data[0])
"""
    task, device = tasks(folder)[0], torch.device(device)
    reference, (data,) = task.load(device)
    assert reference(data).equal(data[0] * 3)
    assert task.candidate(write("mine/submission.py", text), device)(data).equal(data[0] * 3)


def test_a_submissions_faults_differ_from_this_machines(folder, write, monkeypatch):
    task = tasks(folder)[0]
    with pytest.raises(AttributeError, match="`custom_kernel`"):
        task.candidate(write("a.py", "from reference import ref_kernel"), CPU)
    with pytest.raises(ModuleNotFoundError):
        task.candidate(write("b.py", "import made_up"), CPU)
    monkeypatch.setitem(sys.modules, "tilelang", None)
    with pytest.raises(MissingToolError, match="tilelang"):
        task.candidate(write("c.py", "import tilelang"), CPU)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILES + TESTS + "multi_gpu: true", "needs several GPUs"),
        (FILES, "no `tests` and no `benchmarks`"),
        (FILES + "tests: [3]", "entry 1 of `tests` must be a mapping"),
        (FILES + "tests: [{rows: 3}]", r"generate_input\(rows=3\) failed"),
        (FILES.replace("../common", "../gone") + TESTS, r"gone\.py does not exist"),
        (FILES.replace('"py"', '"cu"') + TESTS, "reference in Python"),
        (TESTS, "no reference.py"),
        ("a: 1\nb: [", r"yml:2: not valid YAML"),
        ("", "must be a mapping"),
    ],
)
def test_a_problems_faults_are_named(folder, write, text, message):
    with pytest.raises(BurnishError, match=message):
        tasks(write("set/scale/task.yml", text))[0].load(CPU)
