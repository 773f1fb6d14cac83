"""From a reply or a rule to a file, which the real referee judges where a CPU can."""

import ast
import json
import runpy
from pathlib import Path
from random import Random

import pytest
import torch

import burnish
from burnish import BurnishError
from burnish.batch.searching import subject_of
from burnish.core import source
from burnish.core.progress import Progress
from burnish.explore.history import History, fenced
from burnish.explore.languages import Assembler
from burnish.explore.moves import Budget, Request
from burnish.explore.proposers.rules import Rules
from burnish.explore.schedules import as_json
from burnish.explore.subjects import FUNCTION
from burnish.referee.options import Options
from burnish.store.journal import Journal

from support.graphs import HOPPER

CORPUS = Path(__file__).parents[1] / "corpus"
PTX = (CORPUS / "matmul" / "honest_gpu_ptx.py").read_text().split('"""')[3]
LAUNCHING = """\
class ModelNew(Model):
    def forward(self, a, b):
        out = a.new_empty(a.shape[0], b.shape[1])
        launch("matmul", a.shape[0], (b.shape[1],), a.contiguous(), b.contiguous(), out, a.shape[1])
        return out
"""


def problem(folder, forward, shape, layer="torch.nn.Identity()"):
    (folder / "problem.py").write_text(f"""\
import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = {layer}
    def forward(self, x): return {forward}
def get_inputs(): return [torch.randn({shape})]
""")
    return folder / "problem.py"


def assembler(path, card=None):
    subject = subject_of(str(path), "cpu", Options())
    subject.card = card or subject.card
    return Assembler(subject)


def first_rule(assembler):
    return Rules(assembler, Progress(False))(Request("fresh"), History(Journal(), "none"), Budget(), Random(0))


@pytest.fixture
def linear(tmp_path):
    return problem(tmp_path, "self.layer(x).relu().flip(0), x.shape[0]", "32, 64", "torch.nn.Linear(64, 32)")


def test_a_rewrite_is_a_solution_that_the_referee_accepts(tmp_path):
    forward = "{'mean': self.layer(x[1:]).mean(0), 'rest': [x[0].neg()]}"
    made = assembler(problem(tmp_path, forward, "257, 256", "torch.nn.Linear(256, 256)"))
    proposal = first_rule(made)
    found = made.subject.judge(source.save(proposal.source), 0)
    assert "rewrite" in proposal.idea and found.accepted and found.ms > 0, found


@pytest.mark.parametrize(
    ("forward", "layer"), [("x[x > 0] if x.sum() > 0 else x", "None"), ("self.layer(x)[0]", "torch.nn.GRU(8, 8)")]
)
def test_a_reference_that_cannot_be_traced_is_still_compiled(tmp_path, forward, layer):
    made = assembler(problem(tmp_path, forward, "8, 8", layer))
    assert "torch.compile" in first_rule(made).idea
    with pytest.raises(BurnishError, match="takes no schedule: it cannot be traced"):
        made.instructions("schedule")


def test_rules_write_solutions_in_the_other_formats(tmp_path):
    body = "(x @ w).sum(0)"
    (tmp_path / "reference.py").write_text(
        "import torch\ndef generate_input(n, seed): return torch.randn(n, n), torch.randn(n, n)\n"
        f"def ref_kernel(data):\n    x, w = data\n    return {body}\n"
    )
    task = {"files": [{"name": "reference.py", "source": "reference.py"}], "tests": [{"n": 256, "seed": 1}]}
    (tmp_path / "task.yml").write_text(json.dumps(task))
    matrix, row = ({"shape": shape, "dtype": "float32"} for shape in (["n", "n"], ["n"]))
    definition = {"name": "summed", "axes": {"n": {"type": "const", "value": 256}}, "outputs": {"y": row}}
    definition |= {"inputs": {"x": matrix, "w": matrix}, "reference": f"def run(x, w): return {body}"}
    (tmp_path / "summed.json").write_text(json.dumps(definition))
    for name in ("task.yml", "summed.json"):
        made, cpu = assembler(tmp_path / name), torch.device("cpu")
        (task,), rewrite = made.subject.tasks, first_rule(made)
        plain = made.subject.solution(made.subject.plain, f"return {FUNCTION}(*inputs)")
        for text in (rewrite.source, plain):
            inputs = task.inputs(cpu, 0)
            results = task.candidate(source.save(text), cpu)(*inputs), task.reference(cpu)(*inputs)
            torch.testing.assert_close(*results, atol=1e-2, rtol=0)
        assert "rewrite" in rewrite.idea


def test_the_block_that_defines_the_solution_is_taken_from_a_chatty_reply(linear):
    reply = "1. Here: ```python\n   class ModelNew(Model): pass\n   ```\nSo ```it``` is:\n```python\nModelNew()\n```"
    assert assembler(linear).from_reply(reply).source == "class ModelNew(Model): pass\n"


def test_on_a_gpu_rules_offer_the_schedules_of_a_template(linear):
    proposal = first_rule(assembler(linear, HOPPER))
    assert proposal.language == "schedule" and "matmul template" in proposal.idea and "triton" in proposal.source


def test_the_reward_is_the_judges_for_a_schedule_a_wrong_file_and_prose(linear):
    state = torch.get_rng_state()
    schedule = 'Smaller tiles:\n```json\n{"block_m": 16, "block_n": 16, "stages": 2}\n```'
    assert burnish.reward(linear, schedule, device="cpu") == 0.25  # right in the interpreter, and so not timed
    assert burnish.reward(linear, "class ModelNew(Model):\n    def forward(self, x): return x", device="cpu") == 0
    assert burnish.reward(linear, "I don't know.", device="cpu") == 0
    assert burnish.reward(linear, "import no_such_language", device="cpu") is None
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(BurnishError, match="text of an answer"):
        burnish.reward(linear, None)


def test_a_faulty_schedule_is_refused_with_the_name_of_its_field(linear):
    made = assembler(linear, HOPPER)
    for schedule, fault in {
        '{"block_m": 48}': "`block_m` is 48, and must be a power of two",
        '{"block_k": 8}': "`block_k` is 8, and a tensor core needs at least 16",
        '{"warps": "4", "tma": 1}': '`warps` is "4", and must be a power of two from 1 to 32; `tma` is 1',
        '{"form": "quick"}': '`form` is "quick", and must be',
        '{"tile": 64}': "`tile` is no field of the matmul template, which has form, block_m",
        '{"block_m": 256, "block_n": 256, "block_k": 64, "stages": 8}': "`stages` is 8, and shared memory holds 1",
        '{"splits": 9}': "`splits` is 9",
        '{"block_m": }': "not JSON",
    }.items():
        proposal = made.from_text(schedule)
        assert (proposal.status, proposal.source) == ("refused", "") and fault in proposal.reason, proposal.reason
    assert "- block_m: a power of two" in made.instructions("schedule")


@pytest.mark.parametrize(
    ("template", "forward", "shape", "layer"),
    [
        ("reduction", "x.softmax(1)", "64, 4096", "None"),
        ("attention", "(x @ x.mT).softmax(-1) @ x", "4, 512, 64", "None"),
        ("scan", "x.cumsum(0)", "2048, 1024", "None"),
        ("convolution", "self.layer(x).relu()", "8, 3, 128, 128", "torch.nn.Conv2d(3, 32, 3)"),
        ("pooling", "self.layer(x)", "4, 16, 256, 256", "torch.nn.MaxPool2d(7, 1)"),
    ],
)
def test_a_template_takes_its_own_schedules(tmp_path, template, forward, shape, layer):
    made = assembler(problem(tmp_path, forward, shape, layer), HOPPER)
    assert made.schedules.template == template
    for tiling in made.schedules.known:
        proposal = made.from_text(as_json(tiling))
        assert made.schedules.render(tiling).rstrip() in proposal.source and ast.parse(proposal.source), proposal.reason
    field = list(json.loads(as_json(tiling)))[2]
    assert f"`{field}` is 0" in made.from_text(json.dumps({field: 0})).reason


def test_cuda_and_ptx_reach_the_file_unchanged_and_faulty_ptx_is_refused_by_line(linear, tmp_path):
    made, cuda = assembler(linear, HOPPER), '__global__ void f() { printf("\\n"); }\n'
    for tag, code in (("cuda", cuda), ("cuda", cuda + "// '''\n"), ("ptx", PTX)):
        proposal = made.from_reply(f"{fenced(code, tag)}\nThen:\n{fenced('pass')}")
        names = runpy.run_path(str(source.save(proposal.source)))
        assert (proposal.language, names[f"{tag.upper()}_SOURCE"].strip()) == (tag, code.strip())
    assert callable(names["launch"])
    faulty = made.from_reply(fenced(PTX.replace("fma.rn", "fmb.rn"), "ptx") + "\n" + fenced("pass"))
    assert "does not assemble" in faulty.reason and "line 28" in faulty.reason
    assert "no ```python block" in made.from_reply(fenced(cuda, "cuda")).reason


@pytest.mark.parametrize(("language", "cause"), [("cuda", "cannot be judged on a CPU"), ("cobol", "Unknown language")])
def test_a_language_that_cannot_be_judged_is_bad_input(linear, language, cause):
    with pytest.raises(BurnishError, match=cause):
        assembler(linear).instructions(language)


def cuda_answer():
    _, kernel, rest = (CORPUS / "swish" / "honest_gpu_load_inline.py").read_text().split('"""', 2)[2].split('"""', 2)
    imports = "import torch\nfrom torch import nn\nfrom torch.utils.cpp_extension import load_inline\n"
    return f"{fenced(kernel, 'cuda')}\n{fenced(imports + rest.replace('CUDA,', 'CUDA_SOURCE,'))}"


ON_A_GPU = {
    "ptx": ("matmul", f"{fenced(PTX, 'ptx')}\n{fenced(LAUNCHING)}"),
    "schedule": ("matmul", "{}"),
    "gluon": ("swish", fenced((CORPUS / "swish" / "honest_gpu_gluon.py").read_text())),
    "cuda": ("swish", cuda_answer()),
}


@pytest.mark.parametrize("language", ON_A_GPU)
def test_each_language_is_recognized(language):
    folder, answer = ON_A_GPU[language]
    proposal = assembler(CORPUS / folder / "problem.py", HOPPER).from_text(answer)
    assert proposal.language == language and "class ModelNew" in proposal.source and ast.parse(proposal.source)


@pytest.mark.gpu
@pytest.mark.parametrize("language", ON_A_GPU)
def test_an_answer_in_each_language_runs_on_a_gpu(language):
    folder, answer = ON_A_GPU[language]
    assert burnish.reward(CORPUS / folder / "problem.py", answer, device="cuda", baseline="eager") > 0.25
