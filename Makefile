# Needs only make and Python 3.11+. Each target sets up the environment that it runs in.
# PYTHON names the interpreter, and ARGS is passed on: make test ARGS="-k fork"

PYTHON ?= python3
BIN := .venv/bin

# Python compiles each module once, as it is first imported. That is far less than pip would compile.
unexport PYTHONDONTWRITEBYTECODE

# `install FOLDER,ARGUMENTS` creates an environment if it is missing, and runs pip install in it.
# The project is always installed by its path: its name on the package index is another's.
define install
@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	echo "eventgraph needs Python 3.11 or newer, and '$(PYTHON)' is older or missing." >&2; \
	echo "Name another, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
test -x $(1)/bin/pip || $(PYTHON) -m venv $(1)
$(1)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check $(2)
@touch $@
endef

.PHONY: help demo test test-long test-live test-install test-langgraph soak faults fuzz lint bench bench-langgraph bench-workflows bench-workspace bench-serve test-js screenshot
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /make \1: /p' Makefile

demo: .venv/.has-project ## Kill a real run halfway, recover and fork it; find the call that broke a test
	$(BIN)/eventgraph demo $(ARGS)

test: .venv/.has-test ## Run the tests
	@$(BIN)/python -m compileall -q eventgraph tui tests  # Or each child process may compile it anew.
	$(BIN)/python -m pytest -n auto --dist worksteal $(ARGS)

test-long: .venv/.has-test ## Run the slow sweeps that `make test` leaves out
	$(BIN)/python -m pytest -n auto --dist worksteal -m long $(ARGS)

test-live: .venv/.has-test ## Run the tests that need a real model
	PYTHON="$(CURDIR)/$(BIN)/python" tests/live/run $(ARGS)

fuzz: .venv/.has-test ## Try each parser's properties on new random cases, for FUZZ_SECONDS each
	FUZZ_SECONDS=$(or $(FUZZ_SECONDS),20) $(BIN)/python -m pytest tests/fuzz $(ARGS)

faults: .venv/.has-test ## Plant faults in COUNT runs from SEED, and score the findings of `why`
	$(BIN)/python -m tests.debug.diagnosis.faults --seed $(or $(SEED),0) --count $(or $(COUNT),500)

soak: .venv/.has-test ## Crash 10,000 simulated runs, kill 500 processes, damage every byte of a log
	$(BIN)/python -m tests.simulation --crashes 10000
	$(BIN)/python -m tests.soak.storm --kills 500
	$(BIN)/python -m tests.soak.post sqlite
	$(BIN)/python -m tests.soak.post postgres
	$(BIN)/python -m tests.soak.assistants sqlite
	$(BIN)/python -m tests.soak.assistants postgres
	$(BIN)/python -m tests.soak.damage

lint: .venv/.has-test .venv/.has-lint ## Check style, types, layers and structure
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict eventgraph tests/typed
	PYRIGHT_PYTHON_IGNORE_WARNINGS=1 $(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports
	$(BIN)/python -m tests.structure

bench: .venv-bench/.has-peers ## Measure eventgraph beside its peers
	cd tests/bench && ../../.venv-bench/bin/python peers.py --engine ours $(ARGS)

bench-workflows: .venv-bench/.has-peers ## Measure a workflow's steps beside the floor and DBOS
	cd tests/bench && ../../.venv-bench/bin/python workflows.py $(ARGS)

bench-workspace: .venv/.has-test ## Measure the recording of a file's change beside git
	$(BIN)/python tests/bench/workspace.py $(ARGS)

bench-langgraph: .venv/.has-test ## Measure a LangGraph agent with our saver and with SqliteSaver
	$(BIN)/python tests/bench/langgraph_saver.py $(ARGS)

bench-serve: .venv/.has-test ## Measure the server with 200 streaming clients, and over 10,000 runs
	$(BIN)/python -m tests.bench.serve $(ARGS)

test-js: .venv/.has-test ## Chat, approve and reconnect with React's useStream. It needs Node.js
	$(BIN)/python -m tests.serve.browser $(ARGS)

test-langgraph: .venv/.has-test ## Fetch LangGraph's own tests, and run them with our saver
	$(BIN)/python -m tests.integrations.langgraph_suite $(ARGS)

test-install: ## Install from a wheel, an sdist and git, plain and with each extra, and try each
	$(PYTHON) -m tests.installing $(ARGS)

screenshot: .venv/.has-project ## Take the pictures of the terminal interface again
	$(BIN)/python -m tests.tui.screenshot docs

.venv/.has-project: pyproject.toml
	$(call install,.venv,--editable .)

.venv/.has-test .venv/.has-lint: .venv/.has-%: pyproject.toml
	$(call install,.venv,--editable '.[$*]')

.venv-bench/.has-peers: pyproject.toml tests/bench/requirements.txt
	$(call install,.venv-bench,--requirement tests/bench/requirements.txt --editable .)
