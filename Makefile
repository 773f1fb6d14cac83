PYTHON ?= python3
WORKERS ?= 4
BIN := .venv/bin
# OpenMP's threads spin at every barrier, and lose a time slice there when the cores are shared.
# Inductor would start another Python in every process, to see whether the CPU's vector instructions load.
TESTING := OMP_NUM_THREADS=1 TORCHINDUCTOR_VEC_ISA_OK=1
INTERNALS := tests/compiler/test_optimize.py tests/compiler/test_plans.py tests/compiler/test_stitch.py \
	tests/compiler/test_partition.py tests/compiler/test_rules.py tests/codegen/test_build.py \
	tests/codegen/test_attention_graphs.py tests/codegen/test_pointwise.py tests/referee/test_api.py \
	tests/compiler/test_recordings.py tests/codegen/test_matmul_handoff.py

.PHONY: demo docs test test-gpu test-newest lint

demo: .venv/installed
	$(BIN)/burnish optimize examples/sentence_embedding.py

docs: .venv/installed
	$(BIN)/python benchmarks/tables.py
	$(BIN)/python benchmarks/op_tables.py
	$(BIN)/python benchmarks/ranker.py evaluate benchmarks/results/ranker.jsonl --page docs/ranker.md
	$(BIN)/python -c "from burnish.report.op_library import reference_page; print(reference_page())" > docs/ops/reference.md

test: lint
	$(BIN)/python -m compileall -q src # once, for the hundreds of processes that tests start
	$(TESTING) $(BIN)/pytest --numprocesses 2 --dist loadfile

# No signal reaches a test that waits for a hung kernel, so a thread ends its worker.
test-gpu: .venv/installed
	$(TESTING) $(BIN)/pytest -m gpu --numprocesses $(WORKERS) --dist worksteal --max-worker-restart 50 \
		--timeout 600 --timeout-method thread

# What leans on PyTorch's and Triton's internals, on their newest releases.
test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --upgrade torch --editable ".[hf]" pytest pytest-xdist
	$(TESTING) .venv-newest/bin/pytest --numprocesses 2 --dist loadfile $(INTERNALS)
	$(TESTING) .venv-newest/bin/pytest --numprocesses 2 tests/ops/test_library.py -k "fits_every_card and sm_90"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m compileall -qq -j0 .venv/lib || true # on all cores; some packages hold files for other Pythons
	$(BIN)/pip install --quiet --no-build-isolation iisignature # its build imports NumPy without declaring it
	touch $@
