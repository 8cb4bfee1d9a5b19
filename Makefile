PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt

# Installing does not compile the thousands of modules that are never used, so the others must be cached as they load.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench bench-quick

demo: .venv/.server
	@$(BIN)/throttlewatch demo

test: .venv/.dev
	$(BIN)/pytest

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	@$(BIN)/python -m benchmarks

bench-quick: .venv/.dev
	@$(BIN)/python -m benchmarks --quick

# Secrets for docker compose.
.env:
	@umask 077; for name in CLICKHOUSE_PASSWORD REDIS_PASSWORD \
		THROTTLEWATCH_INGEST_TOKEN THROTTLEWATCH_VIEWER_TOKEN THROTTLEWATCH_ADMIN_TOKEN; do \
		echo "$$name=$$($(PYTHON) -c 'import secrets; print(secrets.token_hex(24))')"; done > $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	@$(PYTHON) -m venv .venv

.venv/.server: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv ..." >&2
	@$(INSTALL) --editable '.[server]'
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv ..." >&2
	@$(INSTALL) --editable '.[server,redis,dev]'
	@touch $@
