"""The learned ranker of matmul tilings: its measurements, its training and its evaluation.

python benchmarks/ranker.py measure ROWS.jsonl --seconds 100   # on a GPU; the same command goes on where it stopped
python benchmarks/ranker.py train ROWS.jsonl                   # needs scikit-learn; writes the model that is shipped
python benchmarks/ranker.py evaluate ROWS.jsonl                # prints Markdown, or writes it into a --page
"""

import time
from pathlib import Path
from typing import Annotated

import typer

Rows = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="What `measure` wrote.")]

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)


@app.command()
def measure(rows: Path, seconds: float = 100, workers: int = 16) -> None:
    """Time every tiling of the held-out shapes, and a sample for each of many others, until the seconds are over."""
    deadline = time.monotonic() + seconds
    from ranking.measuring import Campaign

    Campaign(rows, workers).run(deadline)


@app.command()
def train(rows: Rows, model: Path | None = None) -> None:
    """Fit the trees to the shapes that are not held out."""
    from ranking import tables, training

    from burnish.codegen.matmul.ranker import MODEL_FILE

    training.write(training.train(list(tables.read(rows).values())), model or MODEL_FILE)
    print(f"The model is in {model or MODEL_FILE}.")


@app.command()
def evaluate(rows: Rows, model: Path | None = None, page: Path | None = None) -> None:
    """On the held-out shapes: the ranker against the estimate, and the strategies against random search."""
    from ranking import evaluating, tables
    from tables import filled

    from burnish.codegen.matmul.ranker import MODEL_FILE, Model

    if not (model := model or MODEL_FILE).is_file():
        raise SystemExit(f"There is no model at {model}. Train one first.")
    report = "\n".join(evaluating.report(list(tables.read(rows).values()), Model.read(model)))
    if page:
        page.write_text(filled(page, {"regret": report}))
    else:
        print(report)


if __name__ == "__main__":
    app()
