MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
VERSION ?=
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

# Without cached bytecode, every start of a server would compile vLLM and PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-slow lint bench try-vllm lock install

# A variable, so that --store in ARGS or in a --config file wins. `PREFRONTAL_STORE= make serve` stores nothing.
serve: $(INSTALLED)
	PREFRONTAL_STORE="$${PREFRONTAL_STORE-.store/responses.db}" exec $(BIN)/prefrontal serve $(MODEL) $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

try-vllm: $(INSTALLED)
	$(BIN)/python -m tests.system.upgrade.try_version --version "$(VERSION)" $(ARGS)

lock: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --group dev --quiet --no-header --no-annotate \
		--python-version 3.11 --python-platform x86_64-manylinux_2_34 --output-file requirements.lock

install: $(INSTALLED)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv==0.13.15

# trl only supplies chat templates to the tests.
$(INSTALLED): requirements.lock pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --requirement requirements.lock
	$(BIN)/uv pip install --python $(BIN)/python --no-deps trl==1.20.0 --editable .
	touch $@
