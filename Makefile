# The development environment. `pip install .` needs none of this.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
FRONT_END := $(shell find labextension/src labextension/scripts -type f) labextension/package-lock.json
NPM := PATH="$(abspath $(BIN)):$$PATH" npm --prefix labextension
UV := $(BIN)/python -m uv
PYTEST := pytest -n auto --maxprocesses 4 --dist loadfile
SHORT_SET := tests/magics/test_kernel.py tests/widgets tests/hooks/test_frozen_values.py \
	tests/capture/test_graphs.py tests/export/test_exports.py::test_a_log_has_each_export_apart \
	tests/findings/test_recompiles.py::test_instances_of_one_class_do_not_share_a_budget \
	tests/reduce/test_reduce.py::test_a_mismatch_keeps_its_strides_and_does_not_become_a_crash \
	tests/reduce/test_processes.py \
	tests/experiments/test_general_moves.py::test_contained_lines_run_once_write_in_place_and_free_their_history

# The tests start hundreds of processes, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: lab test test-slow test-torch test-oldest test-newest test-firefox lint browser

lab: $(VENV)/installed
	$(BIN)/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) notebooks/01_tour.ipynb

test: $(VENV)/installed browser
	$(if $(TESTS),,$(NPM) test)
	$(BIN)/python -m $(PYTEST) $(TESTS)

test-slow: $(VENV)/installed browser
	$(UV) pip install --python $(BIN)/python -r pyproject.toml --extra slow
	$(BIN)/python -m pytest -m slow $(TESTS)

# The tests on another torch, in an environment of its own: make test-torch TORCH=2.16
test-torch:
	$(MAKE) test VENV=.venv-torch-$(TORCH) TORCH=$(TORCH)

# A short set of tests on the oldest and on the newest versions. TESTS=tests runs them all.
test-oldest test-newest: test-%: .venv-%/installed
	.venv-$*/bin/python -m $(PYTEST) $(or $(TESTS),$(SHORT_SET))

# Playwright's later releases send commands that Firefox's ESR does not know.
test-firefox: $(VENV)/installed
	$(UV) pip install --python $(BIN)/python --target $(VENV)/firefox playwright==1.60.0
	JITLAB_TEST_FIREFOX=$$(command -v firefox || command -v firefox-esr || echo firefox) \
		PYTHONPATH=$(abspath $(VENV))/firefox $(BIN)/python -m $(PYTEST) $(or $(TESTS),tests/browser)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(NPM) run check

# The tests use a Chromium on the PATH, or else Playwright's own.
browser: $(VENV)/installed
	@command -v chromium || command -v chromium-browser || command -v google-chrome \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium; } \
		|| $(BIN)/playwright install chromium

$(VENV)/torch-$(TORCH):
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv "torch==$(TORCH)$(if $(word 3,$(subst ., ,$(TORCH))),,.*)"
	touch $@

# A CPU build of torch names no Triton, so take the release that goes with the pinned one.
TRITON := $(if $(filter 2.13.0,$(TORCH)),"triton==3.7.*; sys_platform == 'linux'")

$(VENV)/installed: $(VENV)/torch-$(TORCH) pyproject.toml $(FRONT_END)
	$(UV) pip install --python $(BIN)/python --reinstall-package jitlab \
		--editable ".[dev]" $(TRITON)
	touch $@

# These two use the front end that the first environment has built.
OTHER_INSTALL = SKIP_JUPYTER_BUILDER=1 $(UV) pip install --quiet --python $(@D)

# The least version that each dependency allows, with Colab's kernel.
.venv-oldest/installed: $(VENV)/installed
	$(UV) venv --clear --python $(BIN)/python $(@D)
	$(OTHER_INSTALL) --resolution lowest-direct -r pyproject.toml \
		ipykernel==6.17.1 jupyter-client==7.4.9 traitlets==5.7.1
	$(OTHER_INSTALL) --editable ".[dev]"
	touch $@

.venv-newest/installed: $(VENV)/installed
	command -v python3.14 || micromamba create -qy -p $(abspath .venv-python) -c conda-forge python=3.14
	$(UV) venv --clear --python $$(command -v python3.14 || echo .venv-python/bin/python) $(@D)
	$(OTHER_INSTALL) --editable ".[dev]" "torch==2.16.*"
	touch $@
