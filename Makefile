PYTHON ?= python3
PORT ?= 9092
WORKERS ?= 3
LATEST_CODEX ?= 0.177.3
BIN := .venv/bin
QUICK := -m 'not slow and not deploy and not soak and not s3 and not browser'
IN_PARALLEL := --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: demo demo-kafka check test test-slow test-latest test-s3 test-browser test-firefox screenshot lint broker soak bench check-deploy check-image

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

demo: .venv/installed
	@$(BIN)/itemfold demo

demo-kafka: .venv/installed-dev
	@$(BIN)/python -m tests.loop.demo

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

check: lint
	@$(BIN)/python -m compileall -q operators
	$(BIN)/pytest --no-servers $(QUICK) $(IN_PARALLEL)

# Kafka is fetched first, so that the workers do not each start Maven. Bytecode spares every process a compilation.
test: lint
	@$(BIN)/python -m compileall -q operators
	@$(BIN)/python -m tests.support.broker --fetch-only
	$(BIN)/pytest $(QUICK) $(IN_PARALLEL)

test-slow: .venv/installed-dev
	@$(BIN)/python -m tests.support.broker --fetch-only
	$(BIN)/pytest -m slow $(IN_PARALLEL)

# This version is only on npm.
test-latest: .venv/installed-dev
	@$(BIN)/python -m tests.support.broker --fetch-only
	ITEMFOLD_TEST_CODEX=$(LATEST_CODEX) $(BIN)/pytest -m codex $(IN_PARALLEL)

test-s3: .venv/installed-dev
	$(BIN)/pytest -m s3

test-browser: .venv/installed-dev
	$(BIN)/pytest -m browser

test-firefox: .venv/installed-dev
	ITEMFOLD_TEST_BROWSER=firefox-esr $(BIN)/pytest -m browser tests/inspector

screenshot: .venv/installed-dev
	$(BIN)/python -m tests.inspector.screenshot

broker: .venv/installed
	@$(BIN)/python -m tests.support.broker --port $(PORT)

soak: .venv/installed-dev
	$(BIN)/pytest -m soak -s

bench: .venv/installed-dev
	$(BIN)/python -m tests.bench

check-deploy: .venv/installed-dev
	$(BIN)/pytest -m deploy

check-image:
	deploy/check-image
