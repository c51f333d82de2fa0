PYTHON ?= python3
HARBOR_PYTHON ?= python3.12
TRAINERS_PYTHON ?= python3.12
BIN := .venv/bin
AGENTS ?= claude-code codex pi gemini-cli qwen-code kimi-code hermes openclaw opencode rlm prime-agent
OUTAGE_SECONDS ?= 10
INSTALLABLE := $(filter-out rlm prime-agent,$(AGENTS))
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-unit test-slow test-data test-agents test-trainers lint chaos provider-faults bench constraints

demo: .venv/installed
	$(BIN)/rollstream run demo --fresh

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 4 --dist worksteal -m "not slow and not data and not agents and not trainers"

test-unit: .venv/installed-dev
	$(BIN)/pytest tests/unit -m "not slow"

# It stops early, so that a run with many tests that hang still ends, and prints its failures.
test-slow: .venv/installed-dev .venv-verifiers/installed .venv-harbor/installed .venv-inspect/installed
	$(BIN)/pytest --numprocesses 3 --dist loadgroup --timeout 600 --maxfail 3 -m "slow and not agents"

test-data: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --timeout 900 -m data

# rlm and prime-agent are in no registry; their tests skip unless they are on PATH.
test-agents: .venv/installed-dev
	$(if $(INSTALLABLE),$(BIN)/rollstream harness install $(INSTALLABLE))
	tests/offline AGENTS="$(AGENTS)" OUTAGE_SECONDS=$(OUTAGE_SECONDS) $(BIN)/pytest --timeout 600 -m agents $(ARGS)

# slime is in no registry; its test skips unless SLIME is the path of a checkout.
test-trainers: .venv/installed-dev .venv-verifiers/installed .venv-trainers/installed
	tests/offline SLIME="$(SLIME)" $(BIN)/pytest --timeout 600 -m trainers $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

chaos: .venv/installed-dev
	$(BIN)/python -m tests.chaos $(ARGS)

provider-faults: .venv/installed-dev
	$(BIN)/python -m tests.provider_faults $(ARGS)

bench: .venv/installed-dev .venv-verifiers/prepared
	$(if $(if $(ARGS),$(filter pi%,$(ARGS)),all),$(BIN)/rollstream harness install pi)
	tests/offline $(BIN)/python -m benchmarks $(ARGS)

constraints:
	$(PYTHON) -m venv --clear .venv-constraints
	.venv-constraints/bin/pip install --quiet --editable '.[dev]'
	.venv-constraints/bin/pip freeze --exclude-editable > constraints.txt
	rm -rf .venv-constraints

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/installed

# The peer that must be able to read our traces. Its dependencies stay out of our environment.
.venv-verifiers/installed:
	$(PYTHON) -m venv .venv-verifiers
	.venv-verifiers/bin/pip install --quiet verifiers==0.4.0
	touch $@

# The benchmarks run with no network, so what verifiers fetches on its first rollout is fetched here.
.venv-verifiers/prepared: .venv-verifiers/installed
	.venv-verifiers/bin/pip install --quiet uv
	HOME="$(CURDIR)/.venv-verifiers/home" PATH="$(CURDIR)/.venv-verifiers/bin:$$PATH" \
		.venv-verifiers/bin/python -P benchmarks/workload/verifiers_prepare.py
	touch $@

# It runs the tests' Harbor tasks, to compare the rewards, and needs Python 3.12.
.venv-harbor/installed:
	$(HARBOR_PYTHON) -m venv .venv-harbor
	.venv-harbor/bin/pip install --quiet harbor==0.26.0
	touch $@

# Its reader and its viewer must open what `export --format inspect` writes. The tests import little of it, so
# compiling it all would only take time.
.venv-inspect/installed:
	$(PYTHON) -m venv .venv-inspect
	.venv-inspect/bin/pip install --quiet --no-compile inspect_ai==0.3.299
	touch $@

# verl and SkyRL declare GPU libraries and pins that conflict, so they get only what their CPU parts import.
.venv-trainers/installed: pyproject.toml
	$(TRAINERS_PYTHON) -m venv --system-site-packages .venv-trainers
	.venv-trainers/bin/pip install --quiet --editable . trl==1.20.0 sglang-router==0.3.2 'transformers==5.10.*' \
		'ray==2.61.*' 'tensordict==0.10.*' TransferQueue==0.1.11 peft==0.21.0 skyrl-gym==0.4.0 cachetools cloudpathlib \
		codetiming fastapi httpx hydra-core jaxtyping loguru pillow pybase64 pylatexenc torchdata uvicorn zstandard
	.venv-trainers/bin/pip install --quiet --no-deps verl==0.9.1 skyrl==0.5.0
	touch $@
