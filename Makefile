PYTHON ?= python3
BIN := .venv/bin
# Bytecode is cached on first import: the tests start hundreds of interpreters.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test docs benchmark

# CUDA 12's bindings work with every supported driver.
run: .venv/cuda12.installed
	$(BIN)/isorand sample normal --size 1e8 --seed 42 --dtype float32 --device auto

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto

# A full build, since an incremental one does not check the links of unchanged pages.
docs: .venv/docs.installed
	rm -rf build/docs docs/api/generated
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs/site . build/docs
	@echo "Open build/docs/index.html"

benchmark: .venv/benchmark.installed .venv/test.installed
	$(BIN)/python benchmarks/run.py cpu

# Installs the package with one extra.
.venv/%.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]'
	touch $@
