PYTHON ?= python3
BIN := .venv/bin
DEBS := slurmctld slurmd slurm-client munge iproute2 procps slurmdbd mariadb-server-core mariadb-client-core \
	chromium gcc libc6-dev
REQUIREMENTS := $(wildcard tests/*/requirements.txt)

.PHONY: demo test test-gpu wheels lint tools

demo: .venv/demo.stamp
	@scripts/demo.sh

test: lint tools
	$(BIN)/pytest --numprocesses=3 $(PYTEST_ARGS)

# With the Python that PYTHON names, and its own torch. WHEELS is a folder that `make wheels` has filled.
test-gpu:
	@PYTHON='$(PYTHON)' WHEELS='$(WHEELS)' scripts/test-gpu.sh $(GPU_ARGS)

wheels:
	$(PYTHON) -m pip wheel --quiet --wheel-dir '$(or $(WHEELS),.tools/wheels)' . nvtx

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# What cannot be had makes its tests skip, each with the command that would get it.
tools:
	-scripts/get-debs.sh $(DEBS)
	-scripts/get-nsys.sh 2026.1
	-scripts/get-nsys.sh 2024.1

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[demo]'
	@touch $@

.venv/dev.stamp: setup.cfg $(REQUIREMENTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet torch==2.13.0 $(addprefix --requirement ,$(REQUIREMENTS))
	@touch $@ .venv/demo.stamp
