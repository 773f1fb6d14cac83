"""FlashInfer-Bench and SOL-ExecBench."""

import json
import pickle
import sys

import pytest
import torch
from safetensors.torch import save_file

from burnish.core.errors import BurnishError
from burnish.core.task import MissingToolError
from burnish.formats import tasks

CPU = torch.device("cpu")
DEFINITION = {
    "name": "scale_rows",
    "op_type": "pointwise",
    "axes": {
        "rows": {"type": "var"},
        "half": {"type": "const", "value": 2},
        "width": {"type": "expr", "expression": "half ** 3 / 2"},
    },
    "inputs": {"x": {"shape": ["rows", "width"], "dtype": "float32"}, "factor": {"shape": None, "dtype": "float32"}},
    "outputs": {"y": {"shape": ["rows", "4"], "dtype": "float32"}, "count": {"shape": [], "dtype": "int32"}},
    "reference": "def run(x, factor):\n    return {'count': len(x), 'y': x.cuda() * factor}\n",
}
FILLING = "def run(x, factor, y, count):\n    y.copy_(x * factor)\n    count.fill_(len(x))"
RETURNING = "def run(x, factor, unused=0, too=0):\n    return [x * factor, len(x)]"


def workload(rows=3, **inputs):
    return {
        "uuid": f"id{rows}",
        "axes": {"rows": rows},
        "inputs": {"factor": {"type": "scalar", "value": 2.0}} | inputs,
    }


def lines(*records):
    return "\n".join(map(json.dumps, records)) + "\n\n"


def solution(sources, **spec):
    listed = [{"path": path, "content": text} for path, text in sources.items()]
    return {
        "definition": "scale_rows",
        "spec": {"entry_point": f"{next(iter(sources))}::run"} | spec,
        "sources": listed,
    }


@pytest.fixture
def sol(write):
    """The first task of a SOL-ExecBench folder."""

    def make(work=None, **fields):
        write("L1/scale/workload.jsonl", lines(work or workload()))
        return tasks(write("L1/scale/definition.json", DEFINITION | fields).parent)[0]

    return make


def test_axes_scalars_and_outputs(sol, device):
    task, device = pickle.loads(pickle.dumps(sol())), torch.device(device)
    reference, (x, factor) = task.load(device)
    assert (task.case, task.group, x.shape, factor) == ("rows=3", "pointwise", (3, 4), 2.0)
    expected = x * 2, torch.tensor(3, dtype=torch.int32, device=device)
    torch.testing.assert_close(reference(x, factor), expected)
    first, again, other = (task.inputs(device, seed)[0] for seed in (1, 1, 2))
    assert first.equal(again) and not first.equal(other)
    assert sol(op_type=None).group == "L1"


def test_workloads_and_blobs_are_found_in_a_data_set(write):
    stored = {"type": "safetensors", "path": "data/elsewhere/blob/x.safetensors", "tensor_key": "k"}
    traces = [("scale_rows", workload(5, x=stored)), ("other", workload(6)), *[("scale_rows", workload(7))] * 2]
    write("workloads/any/all.jsonl", lines(*({"definition": name, "workload": work} for name, work in traces)))
    save_file({"k": torch.ones(5, 4)}, blob := write("blob/x.safetensors", ""))
    found = tasks(write("definitions/pointwise/scale_rows.json", DEFINITION))
    assert [task.case for task in found] == ["rows=5", "rows=7"]
    found[0].inputs(CPU, 0)[0].zero_()
    assert found[0].inputs(CPU, 0)[0].equal(torch.ones(5, 4))

    save_file({"k": torch.ones(4, 4)}, blob)
    with pytest.raises(BurnishError, match=r"\[4, 4\], but the input `x` is torch.float32 \[5, 4\]"):
        found[0].inputs(CPU, 0)
    blob.write_text("a pointer")
    with pytest.raises(BurnishError, match="git lfs pull"):
        found[0].inputs(CPU, 0)


def test_workloads_beside_a_definition_or_none(write):
    path = write("scale_rows.json", DEFINITION)
    with pytest.raises(BurnishError, match=r"no workloads to give the size of `rows`.*scale_rows\.jsonl"):
        tasks(path)
    write("scale_rows.jsonl", lines(workload(2), workload(2, x={"type": "random"})))
    assert [task.case for task in tasks(path)] == ["rows=2", "rows=2#2"]


def test_custom_inputs_get_the_axes_and_scalars(sol):
    text = """import torch
def make(given, device):
    return {"x": given["factor"] + torch.rand(given["rows"], given["width"], device=device)}
"""
    task = sol(workload(x={"type": "custom"}), custom_inputs_entrypoint="make", reference=text + RETURNING)
    x = task.inputs(CPU, 1)[0]
    assert x.shape == (3, 4) and (x >= 2).all() and x.equal(task.inputs(CPU, 1)[0])


@pytest.mark.parametrize(
    ("name", "dtype", "holds"),
    [
        ("rstd", "float16", lambda x: x.min() > 0),
        ("A_log", "float32", lambda x: x.max() <= -1),
        ("causal_mask", "bfloat16", lambda x: x.tril().eq(0).all() and x[0, 1] < -1e30),
        ("drop_mask", "float32", lambda x: x.unique().tolist() == [0, 1]),
        ("input_norm_weight", "float32", lambda x: abs(x.mean() - 1) < 0.05 < x.std()),
        ("up_proj", "float64", lambda x: 0.1 < x.std() < 0.15),
        ("x", "int8", lambda x: x.min() < -100 and x.max() > 100),
        ("x", "bool", lambda x: 0.4 < x.float().mean() < 0.6),
        ("x", "float8_e4m3fn", lambda x: x.float().abs().max() == 2),
        ("x", "float4_e2m1fn_x2", lambda x: x.shape == (64, 32) and len(x.view(torch.uint8).unique()) > 50),
    ],
)
def test_random_inputs_lie_in_the_benchmarks_ranges(sol, name, dtype, holds):
    task = sol({"axes": {"rows": 64}}, inputs={name: {"shape": ["rows", "rows"], "dtype": dtype}})
    (x,) = task.inputs(CPU, 0)
    assert x.dtype == getattr(torch, dtype) and holds(x)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.py", FILLING),
        ("a.py", RETURNING),
        ("a.json", solution({"main.py": FILLING})),
        ("a.json", solution({"main.py": RETURNING}, destination_passing_style=False)),
        ("a.json", solution({"./src/main.py": "from .a import run", "src/a.py": "from b import run", "b.py": FILLING})),
        ("a.json", solution({"beside.py": None})),
    ],
)
def test_every_style_of_solution_returns_what_the_reference_does(sol, write, name, content):
    write("beside.py", FILLING)
    task = sol()
    reference, inputs = task.load(CPU)
    candidate = task.candidate(write(name, content), CPU)
    first, second = candidate(*inputs), candidate(*inputs)
    torch.testing.assert_close(first, reference(*inputs))
    assert type(first) is tuple and first[0].data_ptr() != second[0].data_ptr()


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (solution({"main.py": FILLING, "../escaped.py": ""}), ValueError, "leaves the solution's folder"),
        (solution({"main.py": FILLING}, entry_point="other.py::run"), ValueError, "not among the `sources`"),
        (solution({"main.py": FILLING}, entry_point="main.py::go"), AttributeError, "`go`"),
        ("{\n,", ValueError, "json:2: not valid JSON"),
        (solution({"main.py": "import made_up"}), ModuleNotFoundError, "made_up"),
        (solution({"main.py": "import made_up"}, dependencies=["made-up >= 2"]), MissingToolError, "made_up"),
        (solution({"main.cpp": ""}, language="cpp"), MissingToolError, "apache-tvm-ffi"),
        (solution({"main.cu": ""}, languages=["cuda_cpp"]), MissingToolError, "needs an NVIDIA GPU"),
        (solution({"a.cpp": "int x = ;"}, binding="torch"), RuntimeError, r"does not build: a\.cpp:1:9: error"),
    ],
)
def test_a_solutions_faults_differ_from_this_machines(sol, write, home, monkeypatch, content, error, message):
    monkeypatch.setitem(sys.modules, "tvm_ffi", None)
    with pytest.raises(error, match=message):
        sol().candidate(write("a.json", content), CPU)
    assert not list(home.rglob("escaped.py"))


def test_a_cpp_solution_is_built_with_its_flags(sol, write):
    text = """#include <pybind11/pybind11.h>
namespace py = pybind11;
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
    module.def("run", [](py::object x, py::object factor) { return py::make_tuple(x * factor, ROWS); });
}
"""
    spec = {"languages": ["cuda_cpp"], "destination_passing_style": False, "compile_options": {"cflags": ["-DROWS=3"]}}
    task = sol()
    reference, inputs = task.load(CPU)
    candidate = task.candidate(write("a.json", solution({"main.cpp": text}, **spec)), CPU)
    torch.testing.assert_close(candidate(*inputs), reference(*inputs))


def expression(text):
    return {"axes": DEFINITION["axes"] | {"width": {"type": "expr", "expression": text}}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (expression("len('abcd')"), "is not a number, a known axis or arithmetic"),
        (expression("rows / 2"), "1.5 is not a whole number"),
        (expression("9 ** 9 ** 9"), "cannot evaluate"),
        (expression("half - rows"), "cannot be negative"),
        ({"inputs": {"x": {"shape": ["depth"], "dtype": "float32"}}}, "`depth` is not defined"),
        ({"inputs": {"x": {"shape": [], "dtype": "fp32"}}}, "'fp32' is unknown"),
        ({"axes": []}, "Make it a mapping"),
        ({"reference": None}, "`reference` is missing"),
        ({"reference": "def run(:"}, "syntax error"),
        ({"reference": "x = 1"}, "does not define `run`"),
        ({"reference": "import made_up"}, "importing its reference failed"),
        ({"work": {"axes": {}}}, r"jsonl:1, `axes`: `rows` is missing"),
        ({"work": workload(z={"type": "random"})}, "has no input `z`"),
        ({"work": workload(x={"type": "custom"})}, "needs a `custom_inputs_entrypoint`"),
        ({"work": workload(x={"type": "safetensors", "path": "gone", "tensor_key": "x"})}, "was not found"),
    ],
)
def test_a_problems_faults_are_named(sol, fields, message):
    with pytest.raises(BurnishError, match=message):
        sol(**fields).load(CPU)
