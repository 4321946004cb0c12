PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

# Tests start hundreds of interpreters, and each would compile the project anew.
unexport PYTHONDONTWRITEBYTECODE

# Four test processes keep two cores busy, as many tests wait for a clock or another process.

.PHONY: demo test test-slow test-ci lint benchmark

demo: $(VENV)/.installed
	$(BIN)/sweep start configs/quickstart.yaml --fresh

test: $(VENV)/.installed
	$(BIN)/pytest -q -n 4 --dist worksteal -m "not slow and not ci"

test-slow: $(VENV)/.installed-all
	$(BIN)/pytest -q -n 4 -m slow --ignore tests/cluster --ignore tests/slurm
	.ci/slurm $(BIN)/pytest -q -n 3 -m slow tests/slurm || test $$? = 77
	.ci/loopback $(BIN)/pytest -q -m slow tests/cluster || test $$? = 77

# The slow tests that fit into the time of CI: some for each library, server and cluster.
KEY_TESTS = tests/coordinator/test_budget.py tests/ui/test_page.py tests/views/report/test_in_browser.py \
	tests/integrations/test_pausing.py \
	tests/pausing/test_gallery.py::test_a_trial_that_freezing_would_disturb_is_not_kept_frozen \
	tests/study/test_shared_database.py tests/test_package.py

test-ci: $(VENV)/.installed-all
	$(BIN)/pytest -q -n 4 --dist worksteal -m "ci and not slow"
	$(BIN)/pytest -q -n 4 -m slow $(KEY_TESTS)
	.ci/slurm $(BIN)/pytest -q -n 3 -m slow tests/slurm --ignore tests/slurm/test_sites.py || test $$? = 77
	.ci/loopback $(BIN)/pytest -q -m slow tests/cluster/test_trials.py || test $$? = 77

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.installed-all
	$(BIN)/python benchmarks/speed.py

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile torch==2.13.0
	$(BIN)/pip install -q --no-compile -e ".[dev]"
	touch $@

$(VENV)/.installed-all: $(VENV)/.installed requirements-ci.txt
	$(BIN)/pip install -q --no-compile -r requirements-ci.txt
	touch $@
