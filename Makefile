PYTHON ?= python3
PIPFLAGS ?=
BIN := .venv/bin

.PHONY: demo install quick test test-slow test-avx2 lint docs

demo: .venv/runnable
	$(BIN)/netmark demo

install: .venv/installed

quick: install
	$(BIN)/pytest -q -m quick

test: install
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "not slow"

test-slow: install
	$(BIN)/pytest -q -n 2 --dist loadgroup -m slow

test-avx2: export ATEN_CPU_CAPABILITY = avx2
test-avx2: export ONEDNN_MAX_CPU_ISA = AVX2
test-avx2: test test-slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build --strict

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# netmark alone
.venv/runnable: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(PIPFLAGS) --editable .
	touch $@

# with every extra and tool
.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(PIPFLAGS) --editable ".[dev]"
	touch $@ .venv/runnable
