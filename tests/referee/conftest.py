import textwrap

import pytest

import burnish
from burnish.referee import race

SWISH = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x)

def get_inputs():
    return [torch.rand(32, 256)]
"""


@pytest.fixture(autouse=True)
def _short_races(monkeypatch):
    monkeypatch.setattr(race, "_SECONDS", (0.05,))


@pytest.fixture
def judge(tmp_path):
    """Judges the body of a `forward(self, x)`, after `before` has run at import."""

    def run(forward, before="", problem=SWISH, device="cpu", **options):
        body = textwrap.indent(textwrap.dedent(forward), " " * 8)
        candidate = f"import torch\n{textwrap.dedent(before)}\nclass ModelNew(torch.nn.Module):\n"
        (tmp_path / "problem.py").write_text(textwrap.dedent(problem))
        (tmp_path / "candidate.py").write_text(f"{candidate}    def forward(self, x):\n{body}\n")
        options.setdefault("baseline", "eager")
        return burnish.check(tmp_path / "problem.py", tmp_path / "candidate.py", device=device, **options)

    return run
