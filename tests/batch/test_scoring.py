from types import SimpleNamespace

import pytest

from burnish.batch import pool, results, scoring
from burnish.core.errors import BurnishError
from burnish.judge.workers import WorkerError
from burnish.referee.options import Options

PROBLEM = """\
import torch
class Model(torch.nn.Module):
    def forward(self, x): return x * 2
def get_inputs(): return [torch.randn(64, 64)]
"""
SOLUTION = "import torch\nclass ModelNew(torch.nn.Module):\n    def forward(self, x): return {}\n"


@pytest.fixture
def judged(monkeypatch):
    """A judge in this process that takes a candidate's text as its speedup. Lists the worker of each verdict."""
    calls = []

    class Worker:
        def __init__(self, zygote):
            pass

        def call(self, function, *arguments, timeout):
            calls.append(self)
            return function(*arguments)

        def close(self):
            pass

    def judge_file(tasks, problem, candidate, device, options):
        if (text := candidate.read_text()) == "crash":
            raise WorkerError("its process was killed")
        if text == "ctrl-c":
            raise KeyboardInterrupt
        status = "accepted" if float(text) else "rejected"
        return SimpleNamespace(to_dict=lambda: {"status": status, "reason": "", "speedup": float(text) or None})

    monkeypatch.setattr(pool, "Zygote", lambda preload: None)
    monkeypatch.setattr(pool, "Worker", Worker)
    monkeypatch.setattr(scoring, "judge_file", judge_file)
    return calls


def score(root, shard="1/1", jobs=1, **options):
    return scoring.score([root / "set"], root / "mine", root / "out.jsonl", shard, "cpu", Options(**options), jobs)


def statuses(scored):
    return {results.key(row): row["status"] for row in scored.rows}


def test_every_pair_is_a_row_whatever_goes_wrong(tree, judged):
    problems = {"set/a.py": PROBLEM, "set/b.py": PROBLEM, "set/c.py": "def ("}
    samples = {"mine/a/0.py": "crash", "mine/a/1.py": "2", "mine/a/2.py": "0", "mine/c.py": "1", "mine/d.py": "1"}
    scored = score(tree(problems | samples))
    assert statuses(scored) == {
        ("set/a.py", "a/0.py"): "not-judged",
        ("set/a.py", "a/1.py"): "accepted",
        ("set/a.py", "a/2.py"): "rejected",
        ("set/b.py", ""): "missing",
        ("set/c.py", "c.py"): "not-judged",
    }
    assert "syntax error" in scored.rows[-1]["reason"] and len(judged) == 4 and len(set(judged)) == 1
    assert scored.to_dict()["fast_1.5"] == 1 / 5 and "Left out d.py" in str(scored)


def test_only_new_and_edited_candidates_are_judged_again(tree, judged):
    root = tree({f"set/{name}.py": PROBLEM for name in "abcd"} | {f"mine/{name}.py": "1" for name in "abc"})
    assert [row["problem"] for row in score(root, "1/2", jobs=2).rows] == ["set/a.py", "set/c.py"]
    assert score(root).to_dict()["missing"] == 1 and len(judged) == 3
    tree({"mine/a.py": "3", "mine/d.py": "4"})
    assert [row["speedup"] for row in score(root).rows] == [3, 1, 1, 4] and len(judged) == 5
    assert len(score(root).rows) == 4 and len(judged) == 5
    with pytest.raises(BurnishError, match="another --baseline"):
        score(root, baseline="eager")


def test_ctrl_c_gives_the_rows_so_far(tree, judged):
    root = tree({"set/a.py": PROBLEM, "set/b.py": PROBLEM, "mine/a.py": "ctrl-c"})
    assert ("set/a.py", "a.py") not in statuses(score(root))
    tree({"mine/a.py": "1"})
    assert list(statuses(score(root)).values()) == ["accepted", "missing"]


def test_the_real_judge_scores_every_format(tree):
    slot = {"shape": ["n"], "dtype": "float32"}
    definition = {"name": "twice", "axes": {"n": {"type": "var"}}, "inputs": {"x": slot}, "outputs": {"y": slot}}
    source = {"path": "main.py", "content": "def run(x, y): y.copy_(x + x)"}
    root = tree(
        {
            "set/1_twice.py": PROBLEM,
            "mine/level_1_problem_1_sample_0_kernel.py": SOLUTION.format("x + x"),
            "mine/level_1_problem_1_sample_1_kernel.py": SOLUTION.format("x * 3"),
            "set/mode/task.yml": "files: [{name: reference.py, source: reference.py}]\ntests: [{n: 4096}]",
            "set/mode/reference.py": "import torch\ngenerate_input = lambda n: torch.randn(n, device='cuda')\n"
            "def ref_kernel(data): return data * 2",
            "mine/mode/submission.py": "def custom_kernel(data): return data + data",
            "set/sol/definition.json": definition | {"reference": "def run(x): return x * 2"},
            "set/sol/workload.jsonl": {"axes": {"n": 4096}},
            "mine/any.json": {"definition": "twice", "spec": {"entry_point": "main.py::run"}, "sources": [source]},
        }
    )
    scored = score(root, baseline="eager")
    assert [row["status"] for row in scored.rows] == ["accepted", "rejected", "accepted", "accepted"], scored.rows
    assert scored.to_dict()["fast_0"] == 0.75 and len(results.read(root / "out.jsonl")) == 4
