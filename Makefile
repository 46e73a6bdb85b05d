PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= Why is the sky blue? Answer in three sentences.
export MODEL PROMPT
BIN := .venv/bin

.PHONY: install run test test-slow lint simulate soak endurance seeds bench docs lock

install: .venv/installed

# Only what running needs, in the versions of the lock file.
.venv/runnable: requirements.lock pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable .
	touch $@

.venv/installed: .venv/runnable
	$(BIN)/pip install --quiet --requirement requirements.lock
	touch $@

run: .venv/runnable
	@$(BIN)/actors-engine run "$$MODEL" "$$PROMPT"

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The tests of the page need Chromium.
test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'slow and not soak'

include gpu.mk

# The root is the package, so mypy must reach it under the package's name.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .mypy && ln -sfn .. .mypy/actors_engine
	cd .mypy && ../$(BIN)/mypy --config-file ../pyproject.toml --package actors_engine
	cd benchmarks && MYPYPATH=.:../.mypy ../$(BIN)/mypy --config-file ../pyproject.toml --explicit-package-bases *.py

simulate: install
	@PYTHONPATH=tests $(BIN)/python -m simulation replay $(or $(SEED),0)

soak: install
	$(BIN)/pip install --quiet --editable '.[ray]'
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m soak --ignore tests/test_endurance.py
	$(MAKE) --jobs 2 --output-sync endurance seeds

endurance: install
	$(BIN)/pytest -m soak tests/test_endurance.py

seeds: install
	PYTHONPATH=tests $(BIN)/python -m simulation soak --minutes $(or $(MINUTES),30)

bench: install
	$(BIN)/python benchmarks/compare.py $(ARGS)

docs: install
	PYTHONPATH=tests $(BIN)/python -m support.generated_docs

# torch's builds for CUDA take only this Triton.
lock:
	rm -rf build/lock && $(PYTHON) -m venv build/lock
	build/lock/bin/pip install --quiet torch==2.13.0 triton==3.7.1 '.[test]'
	build/lock/bin/pip freeze --exclude actors-engine | sed 's/+cpu$$//' > requirements.lock
