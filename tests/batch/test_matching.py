"""Finding problems, and matching solutions to them."""

import pytest

from burnish.batch import catalog, matching
from burnish.core.errors import BurnishError

PROBLEM = "class Model: pass\ndef get_inputs(): pass\n"
SOLUTION = "class ModelNew: pass\n"
DEFINITION = {"name": "norm_h8", "op_type": "norm", "axes": {}, "inputs": {}, "outputs": {}, "reference": ""}
PROBLEMS = {
    "all/level1/9_Add.py": PROBLEM + "import layers",
    "all/level1/10_Mul.py": PROBLEM,
    "all/level2/9_Add.py": PROBLEM,
    "all/course/sort_py/task.yml": "",
    "all/course/sort_py/reference.py": "",
    "all/L1/rope/definition.json": DEFINITION | {"name": "rope_fused", "op_type": None},
    "all/definitions/kind/norm_h8.json": DEFINITION,
}


def names(*paths, **options):
    return [entry.name for entry in catalog.find(paths, **options)]


def test_helpers_and_solutions_are_not_problems(tree):
    others = {
        "all/level1/layers.py": "class Model: pass",
        "all/level1/plot.py": "def plot(): pass",
        "all/level1/9_Add_new.py": SOLUTION + "def get_inputs(): pass",
        "all/level1/.checkpoints/9_Add.py": PROBLEM,
        "all/course/template.py": "def custom_kernel(<fill in>)",
        "all/solutions/a.json": {"definition": "norm_h8", "sources": []},
        "all/mine/copy.py": PROBLEM + SOLUTION,
    }
    root = tree(PROBLEMS | others)
    entries = catalog.find([root / "all"], apart_from=root / "all/mine")
    assert [(entry.name, entry.group) for entry in entries] == [
        ("L1/rope", "L1"),
        ("course/sort_py", "course"),
        ("kind/norm_h8.json", "norm"),
        ("level1/9_Add.py", "level1"),
        ("level1/10_Mul.py", "level1"),
        ("level2/9_Add.py", "level2"),
    ]


def test_a_broken_problem_is_still_found(tree):
    files = {"a.py": "def (", "b.py": "", "c.py": "class Model: pass", "3_d.py": "x = 1", "definitions/e.json": "{"}
    assert len(names(tree(files))) == len(files)


def test_a_problem_has_one_name_however_it_is_reached(tree, monkeypatch):
    folder = tree(PROBLEMS) / "all/course/sort_py"
    monkeypatch.chdir(folder)
    here = folder.relative_to(folder)
    assert names(folder, folder / "task.yml", here, here / "task.yml", here / "..") == ["course/sort_py"]


def test_paths_that_name_nothing_or_clash_are_refused(tree):
    root = tree({"a/set/p.py": PROBLEM, "b/set/p.py": PROBLEM, "c/utils.py": "x = 1"})
    for path, message in (("gone", "does not exist"), ("c", "holds no problem"), (".", "would both be named")):
        with pytest.raises(BurnishError, match=message):
            names(root / path)
    with pytest.raises(BurnishError, match="is not a folder"):
        matching.match([], root / "c/utils.py")


def test_each_rule_of_matching(tree):
    expected = {
        "L1/rope": ["authors/any.json", "rope/kernel.py"],
        "course/sort_py": ["sort_py/submission.py"],
        "kind/norm_h8.json": ["norm_h8.json"],
        "level1/9_Add.py": ["level1/9_Add.py"],
        "level1/10_Mul.py": ["10_Mul/2.py", "10_Mul/10.py", "10_Mul.py", "level_1_problem_10_sample_0_kernel.py"],
        "level2/9_Add.py": ["level2/9_Add/a.py", "level_2_problem_9_sample_3_kernel.py"],
    }
    unmatched = {
        "9_Add.py": "could be for level1/9_Add.py or level2/9_Add.py",
        "level2/10_Mul.py": "matches no problem",
        "level_2_problem_10_sample_0_kernel.py": "matches no problem",
        "notes.py": "matches no problem",
    }
    files = dict.fromkeys([*(name for listed in expected.values() for name in listed), *unmatched], SOLUTION) | {
        "authors/any.json": {"definition": "rope_fused", "sources": [{"path": "part.py"}]},
        "authors/part.py": "",
        "10_Mul/2.py": "import tiles, parts.deep",
        "10_Mul/tiles.py": "",
        "10_Mul/parts/deep.py": "",
        "10_Mul/results.json": [1, 2],
    }
    root = tree(PROBLEMS | {f"mine/{name}": content for name, content in files.items()})
    matches = matching.match(catalog.find([root / "all"]), root / "mine")
    assert {name: set(found) for name, found in matches.solutions.items()} == {k: set(v) for k, v in expected.items()}
    assert matches.unmatched == unmatched


def test_a_problems_own_files_are_not_its_solutions(tree):
    folder = tree(PROBLEMS | {"all/course/sort_py/submission.py": ""}) / "all/course/sort_py"
    assert matching.match(catalog.find([folder]), folder).solutions == {"course/sort_py": ["submission.py"]}
