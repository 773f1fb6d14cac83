import re
import runpy
from pathlib import Path

import pytest

from burnish.report.op_library import reference_page

ROOT = Path(__file__).parents[1]
OP_PAGES = sorted(page.name for page in (ROOT / "docs" / "ops").glob("*.md") if "```python" in page.read_text())


def test_the_benchmark_tables_are_those_of_the_committed_rows(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    tables = runpy.run_path(str(ROOT / "benchmarks" / "tables.py"))
    assert tables["page"]() == tables["PAGE"].read_text()
    assert tables["chart"]() == tables["CHART"].read_text()
    op_tables = runpy.run_path(str(ROOT / "benchmarks" / "op_tables.py"))
    assert op_tables["page"]() == op_tables["PAGE"].read_text()


def test_the_op_reference_is_that_of_the_code():
    assert reference_page() + "\n" == (ROOT / "docs" / "ops" / "reference.md").read_text(), "Run `make docs`."


def test_every_link_leads_somewhere_and_every_page_is_linked():
    pages, reached = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")], {ROOT / "README.md"}
    for page in pages:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for file, anchor in re.findall(r"]\((?!http)([\w./-]*)#?([\w-]*)\)", prose):
            reached.add(target := (page.parent / file).resolve() if file else page)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {"", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)}, page
    assert reached >= set(pages)


def test_the_papers_code_is_where_their_page_says():
    paths = re.findall(r"`(\w+/[\w./]*)`", (ROOT / "docs" / "papers.md").read_text().partition("##")[2])
    assert len(paths) > 40 and [path for path in paths if not (ROOT / "src" / "burnish" / path).exists()] == []


@pytest.mark.parametrize("page", OP_PAGES)
def test_the_examples_of_an_ops_page_run(page):
    """One block after another. A block marked `py` is a sketch, with names that the reader supplies."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "ops" / page).read_text(), re.DOTALL)
    exec("\n".join(blocks), {})


def run_first_example(page):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1], names := {})
    return names


def test_the_example_of_checking_runs():
    assert "large values" in run_first_example("checking.md")["verdict"].reason


def test_the_examples_of_plans_and_ops_run():
    names = run_first_example("plans.md")
    assert names["fast"].weight is names["model"].weight
    assert run_first_example("ops.md")["returns"].shape == (128, 16)


def test_the_example_of_optimizing_runs(capsys):
    names = run_first_example("optimizing.md")
    assert names["y"].shape == (256, 512) and "Whole model" in capsys.readouterr().out
