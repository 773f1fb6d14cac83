import inspect
import pickle
import sys

import pytest
import torch

from burnish.core.errors import BurnishError
from burnish.formats import tasks

CPU = torch.device("cpu")
PROBLEM = """\
import torch
class Model(torch.nn.Linear):
    pass
def get_init_inputs(): return [4, 3]
def get_inputs(): return [torch.randn(2, 4)]
if __name__ == "__main__":
    raise SystemExit("ran as a script")
"""


def task_of(write, text=PROBLEM, name="my problém.py"):
    (task,) = tasks(write(name, text))
    return pickle.loads(pickle.dumps(task))


def test_weights_are_those_of_seed_42_on_both_sides(write, device):
    task, device = task_of(write), torch.device(device)
    solution = write("new.py", "import torch\ntorch.rand(9)\nclass ModelNew(torch.nn.Linear): pass")
    torch.manual_seed(42)
    expected = torch.nn.Linear(4, 3).weight.to(device)
    for model in (task.reference(device), task.candidate(solution, device), task.candidate(task.path, device)):
        assert torch.equal(model.weight, expected) and model.training
    assert type(task.candidate(solution, device)).__name__ == "ModelNew"


def test_inputs_follow_the_seed_and_keep_their_types(write, device):
    text = """import random, numpy
def get_inputs():
    return torch.randint(1000, (9,)).cuda(), {"x": (torch.from_numpy(numpy.random.rand(3)),)}, random.random()
"""
    task, device = task_of(write, PROBLEM + text), torch.device(device)
    first, again, other = (task.inputs(device, seed) for seed in (2**40, 2**40, 1))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert first[0].dtype == torch.int64 and first[1]["x"][0].device.type == device.type
    assert not first[0].equal(other[0]) and not first[1]["x"][0].equal(other[1]["x"][0]) and first[2] != other[2]


def test_the_problem_runs_once_and_not_while_it_is_read(write, capsys):
    task = task_of(write, PROBLEM + "print('ran')")
    assert capsys.readouterr().out == ""
    model, inputs = task.load(CPU)
    assert model(*inputs).equal(task.reference(CPU)(*inputs))
    assert capsys.readouterr().out == "ran\n" and not list(task.path.parent.glob("__pycache__"))


def test_each_folder_has_its_own_neighbours(write):
    text = """import torch, utils
from parts.deep import DEEP
class Model(torch.nn.Module):
    def forward(self):
        from late import LATE
        return utils.VALUE, DEEP, LATE
def get_inputs(): return []
"""
    for folder, value in (("a", 1), ("b", 2)):
        write(f"{folder}/utils.py", f"VALUE = {value}")
        write(f"{folder}/parts/deep.py", "from utils import VALUE as DEEP")
        write(f"{folder}/late.py", f"LATE = {value}")
    task = task_of(write, text, "a/old.py")
    reference, candidate = task.reference(CPU), task.candidate(write("b/new.py", text), CPU)
    assert (reference(), candidate()) == ((1, 1, 1), (2, 2, 2)) and "utils" not in sys.modules


def test_triton_inspect_and_dataclasses_find_a_candidates_source(write):
    text = """from __future__ import annotations
import dataclasses, torch, triton, triton.language as tl
@triton.jit
def kernel(x_ptr):
    tl.store(x_ptr, 1.0)  # é
@dataclasses.dataclass
class Tile:
    rows: int = 8
class ModelNew(torch.nn.Linear):
    parts = kernel, Tile()
"""
    model = task_of(write).candidate(write("triton.py", text), CPU)
    assert "tl.store" in inspect.getsource(model.parts[0].fn) and model.parts[1].rows == 8
    assert inspect.getsource(type(model)).startswith("class ModelNew")


def test_a_candidate_may_use_the_problems_names(write):
    task = task_of(write, PROBLEM + "FACTOR = 3")
    text = "class ModelNew(Model):\n    def forward(self, x): return torch.mul(x, FACTOR)"
    assert task.candidate(write("new.py", text), CPU)(torch.ones(())) == 3


def test_an_edited_candidate_is_read_again(write):
    task, text = task_of(write), "import torch\nclass ModelNew(torch.nn.Linear): version = {}"
    assert [task.candidate(write("new.py", text.format(n)), CPU).version for n in (1, 2)] == [1, 2]


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("x = 1", AttributeError, "`ModelNew` or `Model`"),
        ("def (", SyntaxError, "new.py"),
        ("1/0", ArithmeticError, "by zero"),
    ],
)
def test_a_candidates_faults_are_its_own_exceptions(write, text, error, message):
    with pytest.raises(error, match=message):
        task_of(write).candidate(write("new.py", text), CPU)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\ndef (", r"py:2: syntax error"),
        ("import sys; sys.exit(3)", "importing it failed"),
        ("", "does not define `Model`"),
        (PROBLEM + "def get_inputs(): pass", "returned None"),
        (PROBLEM + "def get_inputs(): 1 / 0", r"get_inputs\(\) failed: ZeroDivisionError.*py:8"),
        (PROBLEM + "Model = lambda *_: 1", "must be a subclass"),
    ],
)
def test_a_problems_faults_are_named(write, text, message):
    with pytest.raises(BurnishError, match=message):
        task_of(write, text).load(CPU)
