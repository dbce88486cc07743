PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Named outright where `python -S` must not see the editable install.
SITE = $(wildcard $(VENV)/lib/python*/site-packages)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/isa/*)

.PHONY: demo test lint bench sanitize
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-demo
	$(BIN)/python examples/digits.py
	$(BIN)/python examples/poisson_race.py

test: $(VENV)/installed-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed-bench
	$(BIN)/pytest bench/kernels

# Python itself is not instrumented, so the runtimes are preloaded and its leaks are ignored.
sanitize: $(VENV)/installed-test
	CXXFLAGS="-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all" \
	  $(BIN)/pip install --quiet --no-deps --upgrade --target output/sanitized .
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=output/sanitized:$(SITE) $(BIN)/python -S -m pytest -q \
	  tests/kernels tests/linalg tests/optim/test_adam.py -k "not triton and not torch"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The stem names one of pyproject.toml's extras.
$(VENV)/installed-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
