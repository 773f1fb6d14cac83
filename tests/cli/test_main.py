"""The commands, as a shell runs them."""

import json
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "burnish"]
PROBLEM = """\
import torch
print("a line for standard output")
class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).mean(0)
def get_init_inputs(): return [1024, 1024]
def get_inputs(): return [torch.randn(1024, 1024)]
"""


def burnish(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=900)


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def problem(tmp_path):
    path = tmp_path / "pooled é.py"
    path.write_bytes(b"\xef\xbb\xbf" + PROBLEM.replace("\n", "\r\n").encode())
    return path


def test_optimize_prints_json_and_nothing_else(problem):
    done = burnish("optimize", problem, "--device", "cpu", "--budget", 300, "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 0 and "capturing the model" in done.stderr
    assert report["status"] == "improved" and report["ms"] < report["baseline"]["ms"] and report["speedup"] > 1
    assert report["baseline"]["name"] in ("eager", "torch.compile") and report["regions"][0]["used"]


def test_out_writes_a_plan_with_a_solution_that_the_judge_accepts(problem, tmp_path):
    assert burnish("optimize", problem, "--device", "cpu", "--budget", 300, "--out", tmp_path / "plan").returncode == 0
    names = {}
    exec((tmp_path / "plan" / "model_new.py").read_text(), names)  # as KernelBench does
    x, outputs = torch.randn(1024, 1024), []
    for name in ("Model", "ModelNew"):
        torch.manual_seed(42)
        outputs.append(names[name](1024, 1024)(x))
    torch.testing.assert_close(*outputs)
    assert not outputs[1].requires_grad
    moved = (tmp_path / "plan").rename(tmp_path / "moved")
    verdict = json.loads(burnish("check", problem, moved / "model_new.py", "--device", "cpu", "--json").stdout)
    assert verdict["accepted"] and verdict["speedup"] > 2, verdict["reason"]


def test_a_hub_model_from_a_config(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "vocab_size": 50, **sizes}))
    options = ["--random-weights", "--batch", 2, "--tokens", 8, "--device", "cpu", "--budget", 0, "--json"]
    report = json.loads(burnish("optimize", f"hf:{tmp_path}", *options).stdout)
    assert report["inputs"] == ["int64[2, 8]"] * 2 and not any(side["rejected"] for side in report["sides"])


def test_ctrl_c_gives_a_report(problem, home):
    command = [*COMMAND, "optimize", str(problem), "--device", "cpu", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "compiling torch.compile" in line)
        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == 0 and "Traceback" not in stderr
    assert "nterrupted" in json.loads(stdout)["notes"][0]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (None, [], "does not exist"),
        ("import torch", [], "does not define `Model`"),
        (PROBLEM, ["--batch", "2"], "are for hf: and timm: targets"),
        (PROBLEM, ["--out", str(ROOT / "docs")], "would be lost"),
        (PROBLEM.replace("def get_inputs", "def inputs"), [], "does not define `get_inputs`"),
        ("x = 1\ndef broken(:\n", [], "p.py:2: syntax error"),
        ("import no_such_package", [], "No module named 'no_such_package'"),
        (PROBLEM.replace("mean(0)", "mean(5)"), [], "p.py:5"),
        (PROBLEM.replace("[1024, 1024]\n", "[]\n"), [], "Model(*get_init_inputs()) failed"),
        (PROBLEM, ["--device", "tpu"], "Unknown device"),
        (PROBLEM + "import time; time.sleep(600)", ["--timeout", "1"], "Raise --timeout"),
        pytest.param(
            PROBLEM,
            ["--device", "cuda"],
            "Pass --device cpu",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU"),
        ),
    ],
    ids=range(12),
)
def test_bad_input_gives_one_message_and_status_2(tmp_path, text, options, message):
    if text is not None:
        (tmp_path / "p.py").write_text(text)
    done = burnish("optimize", tmp_path / "p.py", "--json", *options)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr


def test_bench_has_a_row_for_each_failure_and_resumes(tmp_path, home):
    folder, out = tmp_path / "set", tmp_path / "rows.jsonl"
    folder.mkdir()
    (folder / "1_crash.py").write_text("import os; os.abort()")
    (folder / "2_empty.py").write_text("")
    (folder / "10_good.py").write_text(PROBLEM)
    arguments = ["bench", folder, "--out", out, "--device", "cpu", "--budget", 0, "--json"]

    assert json.loads(burnish(*arguments, "--shard", "1/2", "--jobs", 2).stdout)["problems"] == 2
    first = {row["problem"]: row for row in rows(out)}
    assert "SIGABRT" in first["set/1_crash.py"]["error"] and first["set/10_good.py"]["status"] == "kept-baseline"

    before = out.read_text() + '{"problem": "set/2_em'  # as a kill leaves it
    out.write_text(before)
    totals = json.loads(burnish(*arguments).stdout)
    assert (totals["problems"], totals["failed"], totals["geomean"]) == (3, 2, 1.0)
    assert "does not define" in json.loads(out.read_text().removeprefix(before))["error"]


def test_bench_does_not_write_into_another_file(problem):
    before = problem.read_bytes()
    done = burnish("bench", problem, "--out", problem)
    assert done.returncode == 2 and "is not a row" in done.stderr and problem.read_bytes() == before


def test_doctor_measures_the_device():
    findings = json.loads(burnish("doctor", "--json").stdout)
    assert findings["ceilings"]["bytes_per_s"] > 1e8 and findings["ceilings"]["flops_per_s"]["fp32"] > 1e8
    assert findings["card"]["name"] in burnish("doctor").stdout


def test_importing_loads_no_torch_and_using_changes_no_setting():
    code = """import sys, burnish.cli.main
assert "torch" not in sys.modules
import burnish, torch
burnish.optimize, burnish.explain, burnish.ops, burnish.nn, burnish.optim
assert "torch._dynamo" not in sys.modules
assert not torch.cuda.is_initialized() and torch.get_float32_matmul_precision() == "highest"
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_two_commands_at_once_share_an_empty_store(problem, home):
    arguments = ("optimize", problem, "--device", "cpu", "--budget", 300, "--json")
    with ThreadPoolExecutor(2) as threads:
        runs = list(threads.map(lambda _: burnish(*arguments), range(2)))
    assert [json.loads(run.stdout)["status"] for run in runs] == ["improved"] * 2
    with closing(sqlite3.connect(home / "store.sqlite")) as store:
        assert store.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert store.execute("SELECT count(*) FROM outcomes").fetchone() == (1,)


def test_an_unknown_example_is_named():
    run = burnish("optimize", "example:nothing")
    assert run.returncode == 2 and "no example 'nothing'" in run.stderr


def test_an_editable_install_finds_the_examples():
    from burnish.formats import examples

    for name in examples.NAMES:
        assert examples.locate(f"example:{name}").read_text() == (ROOT / "examples" / f"{name}.py").read_text()


def test_the_wheel_runs_its_example_outside_the_checkout(tmp_path):
    def files(folder):
        return {file.relative_to(folder) for file in folder.rglob("*.*") if file.suffix != ".pyc"}

    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", str(tmp_path), str(ROOT)]
    subprocess.run(build, check=True, capture_output=True)
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--ignore-installed", "--prefix"]
    subprocess.run([*install, tmp_path, *tmp_path.glob("*.whl")], check=True, capture_output=True)
    (site,) = tmp_path.glob("lib/*/site-packages")
    assert files(site / "burnish") == files(ROOT / "src" / "burnish")
    code = f"import burnish.cli.main as cli; assert cli.__file__.startswith({str(site)!r}); cli.main()"
    command = [sys.executable, "-c", code, "optimize", "example:sentence_embedding", "--device=cpu", "--budget=300"]
    printed = subprocess.check_output(command, cwd=site, text=True)
    assert "Whole model" in printed and "reduce_through_linear" in printed
