PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
LOWEST_PYTHON ?= python3.11
BIN := .venv/bin
INSTALLED := .venv/.installed
ON_TWO_CORES := --numprocesses 2 --dist worksteal
LIBRARY_TESTS := export extending hdr opaque_teachers own_segmentation teachers

.PHONY: install demo test test-slow test-newest test-lowest lint lock

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.txt constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/mattekd demo

test: install
	$(BIN)/pytest $(ON_TWO_CORES)

test-slow: install
	$(BIN)/pytest $(ON_TWO_CORES) -m slow --durations 20
	$(MAKE) test-lowest

# The main job, on what pip gives a new user.
test-newest:
	$(NEWEST_PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/pip install --quiet --editable ".[onnx,video]" pytest
	.venv-newest/bin/pytest -m "" tests/integration/test_main_job.py

# The main job and the tests of each library, with every lower bound taken at its word.
test-lowest:
	$(LOWEST_PYTHON) -m venv --clear .venv-lowest
	grep -ohE '[a-z0-9_-]+>=[0-9.]+' requirements.txt pyproject.toml | sed 's/>=/==/' > .venv-lowest/pins
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/pins --editable ".[dev]"
	.venv-lowest/bin/pytest -m slow tests/integration/test_main_job.py
	.venv-lowest/bin/pytest $(ON_TWO_CORES) $(LIBRARY_TESTS:%=tests/integration/test_%.py)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

# On the lowest Python, since its libraries also run on the later ones.
lock:
	$(LOWEST_PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	echo '# The tested versions, for Python 3.11 to 3.13. `make lock` rewrites this file.' > constraints.txt
	$(BIN)/pip freeze --exclude-editable >> constraints.txt
