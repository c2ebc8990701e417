# Every target does its own set-up, into .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
TOOLS := .venv/tools-installed

.PHONY: install demo test test-slow lint closed-loop bench bench-gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade "pip>=25.1"
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(TOOLS): $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --group dev
	# The tests talk to the server through openpi's own client, whose pin on an old NumPy does not matter to them.
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps openpi-client
	touch $@

demo: $(INSTALLED)
	$(BIN)/evoscene-demo

test: $(TOOLS)
	$(BIN)/python -m pytest

test-slow: $(TOOLS)
	$(BIN)/python -m pytest -m slow

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

closed-loop: $(INSTALLED)
	$(BIN)/python -m evoscene_demo.closed_loop --seeds "$(SEEDS)" --tasks "$(TASKS)" --variants "$(VARIANTS)"

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks cpu --upstream "$(UPSTREAM)"

bench-gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks gpu --upstream "$(UPSTREAM)"
