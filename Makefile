PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt
PARALLEL := --numprocesses auto --dist worksteal
ON_A_SERVER := $(addprefix tests/analytics/test_,$(addsuffix .py,maintenance page_queries writer))
SMOKE := tests/analytics tests/state tests/dashboard/test_panels.py tests/alerts/test_receivers.py tests/test_end_to_end.py

# Installing does not compile the thousands of modules that are never used, so the others must be cached as they load.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-quick smoke-highest smoke-lowest-direct lint bench bench-quick

demo: .venv/.server
	@$(BIN)/throttlewatch demo

test: .venv/.dev
	$(BIN)/pytest $(PARALLEL)

test-long: .venv/.dev
	$(BIN)/pytest $(PARALLEL) --long
	THROTTLEWATCH_TEST_CLICKHOUSE=stand-in $(BIN)/pytest $(PARALLEL) $(ON_A_SERVER)

test-quick: .venv/.dev
	$(BIN)/pytest $(PARALLEL) --quick -rfE

# Users get the dependencies that pyproject.toml allows, not our pins. Each target is named for how uv resolves them.
smoke-highest smoke-lowest-direct: smoke-%: .venv/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .cache/$@
	$(BIN)/uv pip compile --quiet --resolution $* $(addprefix --extra=,gate msk postgres redis server) pyproject.toml \
		> .cache/$@/pins.txt
	$(BIN)/uv pip install --quiet --python .cache/$@ --constraint .cache/$@/pins.txt --editable '.[server,redis,dev]'
	.cache/$@/bin/pytest $(PARALLEL) --quick -rfE
	.cache/$@/bin/pytest $(PARALLEL) $(SMOKE)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	@$(BIN)/python -m benchmarks

bench-quick: .venv/.dev
	@$(BIN)/python -m benchmarks --quick

# The secrets and the settings and policy files for docker compose. Those that exist are kept.
.PHONY: .env
.env:
	@install -d -m 755 config; [ -e config/throttlewatch.yaml ] || install -m 644 /dev/null config/throttlewatch.yaml
	@[ -e config/limits.yaml ] || { echo '{service: gate, policies: {}}' > config/limits.yaml; chmod 644 config/limits.yaml; }
	@umask 077; for name in CLICKHOUSE_PASSWORD POSTGRES_PASSWORD REDIS_PASSWORD THROTTLEWATCH_GATE_TOKEN \
		THROTTLEWATCH_INGEST_TOKEN THROTTLEWATCH_VIEWER_TOKEN THROTTLEWATCH_ADMIN_TOKEN; do \
		grep -qs "^$$name=" $@ || printf '\n%s=%s' $$name "$$($(PYTHON) -c 'import secrets; print(secrets.token_hex(24))')" >> $@; \
	done; echo >> $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	@$(PYTHON) -m venv .venv

.venv/.server: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv ..." >&2
	@$(INSTALL) --editable '.[server]'
	@touch $@

# chdb and chdb-core both have chdb/__init__.py. chdb's is meant to win, but uv installs them at the same time.
.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv ..." >&2
	@$(INSTALL) uv
	@$(BIN)/uv pip install --quiet --python .venv --constraint constraints.txt --editable '.[server,redis,dev]'
	@$(BIN)/uv pip install --quiet --python .venv --constraint constraints.txt --no-deps --reinstall chdb
	@touch $@
