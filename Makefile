PYTHON ?= python3
BIN := .venv/bin
DEBS := slurmctld slurmd slurm-client munge iproute2 procps slurmdbd mariadb-server-core mariadb-client-core \
	chromium gcc libc6-dev bindfs
REQUIREMENTS := $(wildcard tests/*/requirements.txt)

.PHONY: demo test test-fast test-gpu test-torch wheels lint tools nsys bytecode

demo: .venv/demo.stamp
	@scripts/demo.sh

test: lint tools bytecode
	$(BIN)/pytest --numprocesses=4 --maxschedchunk=1 $(PYTEST_ARGS)

test-fast: lint nsys bytecode
	$(BIN)/pytest --numprocesses=2 -m 'not slow' $(PYTEST_ARGS)

# Every job starts a dozen Pythons, and where PYTHONDONTWRITEBYTECODE is set each would compile the package.
bytecode: .venv/dev.stamp
	$(BIN)/python -m compileall -q torchx_prof

# With the Python that PYTHON names, and its own torch. WHEELS is a folder that `make wheels` has filled.
test-gpu:
	@PYTHON='$(PYTHON)' WHEELS='$(WHEELS)' scripts/test-gpu.sh $(GPU_ARGS)

# The agent's tests and the main job under the torch that TORCH names, in a venv of its own.
TORCH_VENV ?= .tools/torch-$(TORCH)
TORCH_TESTS ?= tests/agent \
	tests/jobs/test_main_job.py::test_torchx_run_leaves_a_report_per_rank_with_the_steps_asked_for \
	tests/jobs/test_main_job.py::test_the_torch_backend_needs_no_nsys

test-torch: nsys
	@test -n '$(TORCH)' || { echo 'name a version, as in: make test-torch TORCH=2.6.0' >&2; exit 2; }
	$(PYTHON) -m venv $(TORCH_VENV)
	grep -v '^torch==' tests/agent/requirements.txt >$(TORCH_VENV)/frameworks.txt
	$(TORCH_VENV)/bin/pip install --quiet --editable . torch==$(TORCH) hypothesis nvtx pytest pytest-xdist \
		--requirement $(TORCH_VENV)/frameworks.txt
	cp tests/support/spare_gc.pth $(TORCH_VENV)/lib/python*/site-packages/
	$(TORCH_VENV)/bin/pytest $(TORCH_TESTS) $(PYTEST_ARGS)

wheels:
	$(PYTHON) -m pip wheel --quiet --wheel-dir '$(or $(WHEELS),.tools/wheels)' . nvtx

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# What cannot be had makes its tests skip, each with the command that would get it.
tools: nsys | $(BIN)/pip
	-scripts/get-debs.sh $(DEBS)
	-test -d .tools/py-spy || $(BIN)/pip install --quiet --target .tools/py-spy py-spy

nsys:
	-scripts/get-nsys.sh 2026.1
	-scripts/get-nsys.sh 2024.1

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[demo]'
	@touch $@

.venv/dev.stamp: setup.cfg tests/support/spare_gc.pth $(REQUIREMENTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet torch==2.13.0 $(addprefix --requirement ,$(REQUIREMENTS))
	cp tests/support/spare_gc.pth .venv/lib/python*/site-packages/
	@touch $@ .venv/demo.stamp
