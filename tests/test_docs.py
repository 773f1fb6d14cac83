import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_benchmark_tables_are_those_of_the_committed_rows():
    tables = runpy.run_path(str(ROOT / "benchmarks" / "tables.py"))
    assert tables["page"]() == tables["PAGE"].read_text()


def test_the_first_example_runs(capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "optimizing.md").read_text(), re.DOTALL)[1]
    exec(example, names := {})
    assert names["y"].shape == (256, 512) and "Whole model" in capsys.readouterr().out
