PYTHON ?= python3
OUT ?= out
JOB ?= configs/jobs/default.toml
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup --no-loadscope-reorder
# The tests start hundreds of Python processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: tune regen test test-cluster test-engines lint bench bench-cluster bench-gpu setup

tune: setup  # make tune SHAPES="server.log 16x2112x7168" ARGS="--trials 32"
	$(BIN)/aiter-tuner tune $(SHAPES) --out "$(OUT)" $(ARGS)

regen: setup  # make regen JOB=configs/jobs/mi355x.toml ARGS=--check
	$(BIN)/aiter-tuner regen "$(JOB)" $(ARGS)

test: .venv/dev.stamp
	$(PYTEST) -m "not cluster" $(ARGS)

test-cluster: .venv/dev.stamp
	$(PYTEST) -m cluster $(ARGS)

test-engines: .venv/dev.stamp .venv-engines/stamp
	ENGINES_PYTHON="$(CURDIR)/.venv-engines/bin/python" $(BIN)/python -m pytest -n 2 tests/engines $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/dev.stamp
	$(BIN)/python benchmarks/dispatch.py
	$(BIN)/python benchmarks/gfx950.py
	$(BIN)/python benchmarks/search.py benchmarks/recordings/h200_gemm.csv docs/search.svg

bench-cluster: .venv/dev.stamp
	PYTHONPATH=tests $(BIN)/python benchmarks/throughput.py
	PYTHONPATH=tests $(BIN)/python benchmarks/soak.py

bench-gpu: tune
	$(BIN)/python benchmarks/kernels.py "$(OUT)"
	$(BIN)/python benchmarks/autotune.py

setup: .venv/base.stamp  # make setup EXTRAS=ray
	$(if $(EXTRAS),$(PYTHON) scripts/make_venv.py $(EXTRAS))

.venv/base.stamp: pyproject.toml
	$(PYTHON) scripts/make_venv.py
	@touch $@

.venv/dev.stamp: pyproject.toml
	$(PYTHON) scripts/make_venv.py dev
	@touch $@ .venv/base.stamp

# The engines' wheels ask for CUDA's packages, which the meta device does without.
.venv-engines/stamp: tests/engines/requirements.txt
	$(PYTHON) -m venv .venv-engines
	.venv-engines/bin/pip install --quiet --disable-pip-version-check -r $<
	.venv-engines/bin/pip install --quiet --disable-pip-version-check --no-deps vllm==0.36.0 sglang==1.0.1 torchvision==0.28.0
	@touch $@
