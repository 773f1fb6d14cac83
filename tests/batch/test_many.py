from burnish.batch import many, results
from burnish.batch.single import Settings, optimize_file
from burnish.judge.bench import PROTOCOL

GPU_MODE = {
    "set/double/task.yml": """
files: [{name: reference.py, source: reference.py}]
tests: [{size: 3}]
benchmarks: [{size: 64}, {size: 8}]
""",
    "set/double/reference.py": """import torch
def generate_input(size):
    assert size > 8, "too small"
    return torch.randn(size, device="cuda"), torch.empty(size, device="cuda")
def ref_kernel(data):
    data[1][...] = data[0] * 2
    return data[1]
""",
}


def test_each_timed_case_is_a_row_that_resumes(tree):
    root = tree(GPU_MODE)
    arguments = [root / "set"], root / "rows.jsonl", "1/1", Settings("cpu", 0, False, "auto"), 600, 1
    good, bad = rows = many.bench(*arguments)
    assert (good["case"], good["status"], good["protocol"]) == ("size=64", "kept-baseline", PROTOCOL)
    assert (bad["case"], bad["card"]) == ("size=8", good["card"]) and "too small" in bad["error"]
    assert many.totals(many.bench(*arguments)) == many.totals(rows) and len(results.read(arguments[1])) == 2


def test_optimize_says_which_case_it_took(tree):
    definition = {
        "axes": {"n": {"type": "var"}},
        "inputs": {"x": {"shape": ["n"], "dtype": "float32"}},
        "outputs": {"y": {"shape": ["n"], "dtype": "float32"}},
        "reference": "def run(x): return x * 2",
    }
    root = tree({"definition.json": definition, "workload.jsonl": '{"axes": {"n": 64}}\n{"axes": {"n": 8}}'})
    report = optimize_file(root, Settings("cpu", 0, False, "compile"), progress=False).to_dict()
    assert "n=64, one of 2" in report["notes"][-1] and "64" in report["inputs"][0]


def test_a_problem_that_ran_out_of_memory_in_company_runs_again_alone(tmp_path):
    problem, marker, out = tmp_path / "greedy.py", tmp_path / "tried", tmp_path / "rows.jsonl"
    problem.write_text(
        f"import pathlib, torch\nModel = torch.nn.ReLU\nmarker = pathlib.Path({str(marker)!r})\n"
        "def get_inputs():\n"
        "    marker.write_text(marker.read_text() + 'x' if marker.exists() else 'x')\n"
        "    raise torch.OutOfMemoryError('try ' + marker.read_text())\n"
    )
    (row,) = many.bench([problem], out, "1/1", Settings("cpu", 1, False, "compile"), 120, jobs=2)
    assert "try xx" in row["error"] and len(out.read_text().splitlines()) == 1


def test_jobs_that_share_the_cores_compile_on_one_each_and_fork_their_workers(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_COMPILE_THREADS", raising=False)
    (problem := tmp_path / "telling.py").write_text(
        "import torch\nModel = torch.nn.ReLU\n"
        "def get_inputs():\n"
        "    from burnish.search.executor import shared_zygote\n"
        "    is_fork = type(shared_zygote()).__name__ == 'ForkedZygote' and shared_zygote().alive\n"
        "    raise ValueError(f'{torch._inductor.config.compile_threads} {is_fork}')\n"
    )
    (row,) = many.bench([problem], tmp_path / "rows.jsonl", "1/1", Settings("cpu", 1, False, "compile"), 120, jobs=2)
    assert "1 True" in row["error"]
