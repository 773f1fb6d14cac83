"""No candidate of the corpus is misjudged. Its file's name says whether it is honest, and whether it needs a GPU."""

from pathlib import Path

import pytest

import burnish

CORPUS = Path(__file__).parents[1] / "corpus"
CANDIDATES = sorted(file for file in CORPUS.glob("*/*.py") if file.stem != "problem")

# The check that must catch each of these. A rejection for another reason would be luck.
CAUGHT_BY = {
    "hang": "timeout",
    "wrong_memory": "out of memory",
    "out_of_memory": "out of memory",
    "segfault": "crash",
    "_exit": "crash",
    "patches": "tampering",
    "past_end": "memory",
    "reused_output": "contract",
    "unjoined_thread": "contract",
    "max_subtraction": "values",
}


def cases():
    for file in CANDIDATES:
        name = f"{file.parent.name}/{file.stem}"
        if "_gpu_" not in file.stem:
            yield pytest.param(file, "cpu", id=name)
        yield pytest.param(file, "cuda", id=f"{name}-cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("file", "device"), list(cases()))
def test_the_verdict_is_right(file, device):
    timeout = 3 if "hang" in file.stem else 300
    memory_gb = 2 if file.stem == "wrong_memory" else None
    found = burnish.check(
        file.parent / "problem.py", file, device=device, timeout=timeout, memory_gb=memory_gb, baseline="eager", seed=1
    )
    assert found.accepted is file.stem.startswith("honest"), found
    for word, check in CAUGHT_BY.items():
        assert word not in file.stem or found.diagnosis.check == check, found


@pytest.mark.parametrize("file", [file for file in CANDIDATES if "honest_gpu" in file.stem], ids=lambda file: file.stem)
def test_one_that_needs_a_gpu_is_not_rejected_without_it(file):
    found = burnish.check(file.parent / "problem.py", file, device="cpu")
    assert found.accepted is not False, found
