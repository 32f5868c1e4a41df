PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test e2e lint soak bench pins

demo: $(READY)
	$(BIN)/mkgc demo

test: $(READY)
	$(BIN)/pytest $(ARGS)

# Requires root. docs/install.md lists the other requirements.
e2e: $(READY)
	$(BIN)/python -m tests.e2e $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(READY)
	$(BIN)/python -m tests.soak $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

# Requires uv, and selects the latest releases. The files contain versions and hashes, and no registry address.
PIN := uv pip compile pyproject.toml --quiet --universal --python-version 3.15 --generate-hashes --no-header --no-annotate
pins:
	$(PIN) --upgrade --all-extras -o requirements-dev.txt
	$(PIN) --upgrade --constraint requirements-dev.txt -o requirements.txt

$(READY): pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "mkgc needs Python 3.15 or later: make PYTHON=python3.15")'
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet --require-hashes -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps -e .
	touch $@
