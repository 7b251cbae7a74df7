PYTHON ?= python3
BIN := .venv/bin
UV := .tools/bin/uv
PEERS ?= .tools/peers
READY := .venv/.ready

.PHONY: run setup test lint format docs test-browser test-conda test-faults test-package test-slurm test-studies \
	fuzz validate benchmark benchmark-accuracy

run: $(READY)
	$(BIN)/prsflow run

setup: $(READY)

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet --disable-pip-version-check uv

$(READY): pyproject.toml uv.lock .python-version | $(UV)
	$(UV) sync --quiet --frozen
	touch $@

test: $(READY)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# Each needs more than Python, or more time: CONTRIBUTING.md says what.
test-browser test-conda test-faults test-package test-slurm test-studies: test-%: $(READY)
	$(BIN)/pytest -m $* --numprocesses $(if $(filter studies faults package,$*),2,0)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/snakefmt Snakefile workflow

docs: $(READY)
	$(BIN)/python -m prsflow.config.reference config
	$(BIN)/python -m prsflow.api.reference docs/python.md
	$(BIN)/prsflow run --dry-run --forceall --rulegraph dot | sed -n '/^digraph/,$$p' | dot -Tsvg > docs/rulegraph.svg

fuzz: $(READY)
	$(BIN)/python -m tests.fuzz $(OPTIONS)

validate: $(READY)
	$(BIN)/python -m benchmarks.validate

$(PEERS)/.ready: benchmarks/install-peers.sh | $(UV)
	bash benchmarks/install-peers.sh $(PEERS) $(UV)
	touch $@

benchmark: $(READY) $(PEERS)/.ready
	$(BIN)/python -m benchmarks.speed --peers $(PEERS) $(OPTIONS)

benchmark-accuracy: $(READY) $(PEERS)/.ready
	$(BIN)/python -m benchmarks.accuracy --peers $(PEERS) $(OPTIONS)
	$(BIN)/python -m benchmarks.accuracy_ancestry --peers $(PEERS)
