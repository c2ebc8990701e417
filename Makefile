# Every target does its own set-up, into .venv, with the Python that .python-version names.
VERSION := $(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed-$(VERSION)
TOOLS := .venv/tools-installed
UV ?= $(or $(shell command -v uv),.uv/bin/uv)
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt
# Without cached bytecode, every process would spend seconds on compiling PyTorch's modules.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-metaworld demo test test-integration test-slow lint closed-loop bench bench-gpu bench-null-gpu

install: $(INSTALLED)

install-metaworld: $(INSTALLED)
	$(INSTALL) --editable '.[metaworld]'

# For a machine without uv. Any Python will do, and outside this folder pyenv does not insist on ours.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet --constraint constraints.txt uv

# uv finds that Python on the machine, or else fetches it.
$(INSTALLED): pyproject.toml constraints.txt | $(filter .uv/bin/uv,$(UV))
	$(BIN)/python --version 2>/dev/null | grep -q '^Python $(VERSION)\.' || $(UV) venv --quiet --clear --python $(VERSION) .venv
	$(INSTALL) --editable .
	touch $@

$(TOOLS): $(INSTALLED)
	$(INSTALL) --group dev --editable '.[metaworld]'
	@# The tests talk to the server through openpi's own client, whose pin on an old NumPy does not matter to them.
	$(INSTALL) --no-deps openpi-client
	touch $@

demo: $(INSTALLED)
	$(BIN)/evoscene-demo

test: $(TOOLS)
	$(BIN)/python -m pytest -n auto --dist loadfile

test-integration: $(TOOLS)
	$(BIN)/python -m pytest -m 'integration and not slow'

test-slow: $(TOOLS)
	$(BIN)/python -m pytest -m slow

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

closed-loop: install-metaworld
	$(BIN)/python -m evoscene_demo.closed_loop --seeds "$(SEEDS)" --tasks "$(TASKS)" --variants "$(VARIANTS)"

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks cpu --upstream "$(UPSTREAM)"

bench-gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks gpu --upstream "$(UPSTREAM)"

bench-null-gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks null-gpu
