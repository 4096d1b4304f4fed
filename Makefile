# Python 3.14 has a wheel for every dependency. On 3.15, pip compiles orjson. The lookup runs outside this directory,
# where a version manager cannot fail on a `.python-version` that is not installed.
FIND_PYTHON := import sys; print(sys.executable)
PYTHON ?= $(shell python3.14 -c '$(FIND_PYTHON)' 2>/dev/null || (cd / && python3 -c '$(FIND_PYTHON)'))
VENV ?= .venv
BIN := $(VENV)/bin
HEAVY_VENV ?= .venv-heavy
WORKERS ?= 3
COMPILE_BYTECODE ?= --compile-bytecode
PARALLEL := -n $(WORKERS) --dist worksteal
NPM := npm --prefix agents/typescript
NODE_MODULES := agents/typescript/node_modules/.package-lock.json
IDENTITY_PROVIDER := tests/support/identity_provider/node_modules/.package-lock.json

.PHONY: demo test test-sqlite test-postgres test-heavy test-sdk test-typescript lint lint-typescript pins

demo: $(VENV)/.server
	$(BIN)/runtab demo

test: test-typescript test-sqlite test-postgres test-heavy

test-sqlite: $(VENV)/.dev $(NODE_MODULES) $(IDENTITY_PROVIDER)
	$(BIN)/pytest $(PARALLEL) $(ARGS) $(SQLITE_ARGS)

# Repeats the database tests on PostgreSQL.
test-postgres: $(VENV)/.dev $(NODE_MODULES) $(IDENTITY_PROVIDER)
	TEST_DATABASE=postgres $(BIN)/pytest $(PARALLEL) $(ARGS) $(POSTGRES_ARGS)

# Tests LiteLLM, CrewAI and LlamaIndex, which conflict with the other dependencies.
test-heavy: $(HEAVY_VENV)/.heavy $(VENV)/.dev
	SERVER_VENV=$(VENV) $(HEAVY_VENV)/bin/pytest tests/heavy $(ARGS)

test-sdk: $(VENV)/.dev
	$(BIN)/pytest $(PARALLEL) tests/runtab $(ARGS)

# Its tests with a real tracker are in tests/typescript, which pytest runs.
test-typescript: $(NODE_MODULES)
	$(NPM) test

lint-typescript: $(NODE_MODULES)
	$(NPM) run lint
	agents/typescript/node_modules/.bin/oxlint --deny-warnings -c agents/typescript/.oxlintrc.json benchmarks/typescript

lint: $(VENV)/.dev lint-typescript
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	RUNTAB_DATA_DIR=$(VENV)/data $(BIN)/mypy
	$(BIN)/lint-imports

pins: $(BIN)/uv
	$(BIN)/uv pip compile -q pyproject.toml --extra server --group dev --universal --python-version 3.14 \
		--upgrade --no-header --no-annotate -o constraints.txt
	$(BIN)/uv pip compile -q pyproject.toml --group heavy --universal --python-version 3.14 \
		--upgrade --no-header --no-annotate -o constraints-heavy.txt

%/node_modules/.package-lock.json: %/package-lock.json
	npm --prefix $* ci

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q uv

$(VENV)/.server: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install -q -p $(VENV) $(COMPILE_BYTECODE) -c constraints.txt -e '.[server]'
	touch $@

$(VENV)/.dev: $(VENV)/.server
	$(BIN)/uv pip install -q -p $(VENV) -c constraints.txt --group dev
	touch $@

$(HEAVY_VENV)/.heavy: pyproject.toml constraints-heavy.txt | $(BIN)/uv
	$(BIN)/uv venv -q --allow-existing -p $(BIN)/python $(HEAVY_VENV)
	$(BIN)/uv pip install -q -p $(HEAVY_VENV) -c constraints-heavy.txt -e . --group heavy
	touch $@
