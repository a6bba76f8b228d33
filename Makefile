# Every target but `gpu` sets up what it needs, in a virtual environment of its own.
# Without PYTHON=..., scripts/find-python chooses that environment's interpreter, since python3 may be too new.
PYTHON ?= python3
FIND_PYTHON = $(if $(filter file,$(origin PYTHON)),scripts/find-python,echo $(PYTHON))
VENV ?= .venv
BIN := $(VENV)/bin
# PIP="uv pip" installs faster.
PIP ?= pip

# $(call pip_install,VENV) is the command that installs into that virtual environment.
pip_install = VIRTUAL_ENV="$$(cd $(1) && pwd)" PATH="$$(cd $(1) && pwd)/bin:$$PATH" $(PIP) install --quiet

.PHONY: demo install test test-slow wheel test-wheel lint format benchmark gpu

demo: $(VENV)/.core
	$(BIN)/jaxmp demo $(ARGS)

install: $(VENV)/.core
	@echo "jaxmp is installed. To use it, run: . $(BIN)/activate"

# `make test MARKERS=` runs the slow tests too.
MARKERS ?= not slow
test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m "$(MARKERS)" $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m slow $(ARGS)

# The oldest supported JAX, which GPU images ship. `make test-wheel WHEEL_PINS=` takes the latest.
WHEEL_PINS ?= jax==0.11.2 sentencepiece==0.2.2
wheel:
	rm -rf build && mkdir -p build/trial
	python="$$($(FIND_PYTHON))" && "$$python" -m venv build/venv
	build/venv/bin/pip wheel --quiet --no-deps --wheel-dir build/wheel .
	$(call pip_install,build/venv) "$$(echo build/wheel/*.whl)[test,plan]" $(WHEEL_PINS)
	cp -R tests benchmarks docs examples *.md LICENSE pyproject.toml build/trial

# In a folder without the sources, so that only what the wheel holds can be imported.
# It leaves out the tests of file formats, data and tasks, whose results depend little on JAX's version.
WHEEL_TESTS ?= $(addprefix --ignore=tests/,cli converters data models quantized tasks test_examples.py test_notebooks.py)
test-wheel: wheel
	cd build/trial && ../venv/bin/jaxmp demo --offline
	cd build/trial && ../venv/bin/pytest -n 2 --dist loadfile -m "not slow" $(WHEEL_TESTS) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# DATA=FOLDER, with SciTLDR's train.source and train.target, adds the races with TRL.
benchmark: $(VENV)/.dev
	$(call pip_install,$(VENV)) --editable ".[peers]"
	$(BIN)/python -m benchmarks.speed $(if $(DATA),--data $(DATA))
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.experts
	$(BIN)/python -m benchmarks.quantized
	$(BIN)/python -m benchmarks.convert
	$(BIN)/python -m benchmarks.traffic
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.plan

# With PYTHON as it is: a GPU image has its own JAX and PyTorch, and often no network. A failure stops no later part.
# selftest and the tests run concurrently, and the benchmark has the GPU to itself for the rest of GPU_SECONDS.
GPU_SECONDS ?= 570
GPU_CHECK_SECONDS ?= 180
gpu:
	@failed=""; start=$$(date +%s); \
	run="env XLA_PYTHON_CLIENT_PREALLOCATE=false timeout --foreground --kill-after 10 $(GPU_CHECK_SECONDS) $(PYTHON) -m"; \
	workers=$$($(PYTHON) -c "import xdist; print('-n 6')" 2>/dev/null); \
	$$run jaxmp selftest & selftest=$$!; \
	JAX_PLATFORMS=cuda $$run pytest tests/test_gpu.py -q $$workers --durations 5 || failed="$$failed tests"; \
	wait $$selftest || failed="$$failed selftest"; \
	elapsed=$$(($$(date +%s) - start)); echo "selftest and the tests took $$elapsed s."; \
	$(PYTHON) -m benchmarks.gpu $(ARGS) --total-timeout $$(($(GPU_SECONDS) - elapsed)) $(if $(DATA),--data $(DATA)) \
		|| failed="$$failed benchmark"; \
	if [ -n "$$failed" ]; then echo "Failed or timed out:$$failed"; exit 1; fi

$(BIN)/python:
	python="$$($(FIND_PYTHON))" && "$$python" -m venv $(VENV)

# An existing environment may be from another Python, and pip's error would not name it.
CHECK_VENV = $(BIN)/python -c 'import sys; sys.exit(not (3, 12) <= sys.version_info[:2] <= (3, 14))' || { \
	echo "$(VENV) has $$($(BIN)/python --version), but jaxmp needs 3.12 to 3.14. Delete $(VENV), and run make again." >&2; \
	exit 1; }

# `make demo EXTRAS=cuda12` installs JAX's CUDA support too.
$(VENV)/.core: pyproject.toml $(if $(EXTRAS),force) | $(BIN)/python
	@$(CHECK_VENV)
	$(call pip_install,$(VENV)) --editable ".$(if $(EXTRAS),[$(EXTRAS)])"
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	@$(CHECK_VENV)
	$(call pip_install,$(VENV)) --editable ".[test,oracles,lint,plan,wandb,mlflow,trackio,harness]"
	touch $@ $(VENV)/.core

force:
