PYTHON ?= python3
BIN := .venv/bin
# The protobuf compiler pins an old protobuf, so it has an environment of its own.
PROTOC := .venv/protoc

.PHONY: demo demo-lab test test-fast lint test-gpu test-generated test-system test-kubernetes \
	recordings bench proto docs

$(BIN)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(PROTOC)/.installed: proto/requirements.txt
	$(PYTHON) -m venv $(PROTOC)
	$(PROTOC)/bin/pip install --quiet --requirement proto/requirements.txt
	touch $@

demo: $(BIN)/.installed
	@PATH="$(abspath $(BIN)):$$PATH" sh examples/demo.sh

demo-lab: $(BIN)/.installed
	@PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python examples/demo_lab.py

lint: $(BIN)/.installed $(PROTOC)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	sh scripts/generate_protos.sh $(PROTOC) --check
	$(BIN)/python scripts/findings_page.py | diff -q - docs/findings.md || { echo "Run 'make docs'."; exit 1; }
	$(BIN)/muster schema | diff -q - docs/job.schema.json || { echo "Run 'make docs'."; exit 1; }

# More workers than two cores, since many tests wait for a deadline.
test: lint
	$(BIN)/pytest --numprocesses 4 --dist loadgroup

test-fast: $(BIN)/.installed
	$(BIN)/pytest -p pure_only --numprocesses 2 --dist worksteal --quiet \
		--ignore tests/end_to_end --ignore tests/system

test-gpu: $(BIN)/.installed
	$(BIN)/pytest -m gpu -rs

test-generated: $(BIN)/.installed
	GENERATED=500 $(BIN)/pytest --numprocesses 6 --dist worksteal tests/end_to_end/test_generated.py

recordings: $(BIN)/.installed
	$(BIN)/pytest -m record --numprocesses 4

test-system: $(BIN)/.installed
	sh scripts/system_packages.sh
	sh scripts/unpack_daemons.sh .venv/daemons
	sh scripts/install_apptainer.sh .venv/apptainer
	$(BIN)/pytest -m system --numprocesses 2

test-kubernetes: $(BIN)/.installed
	sh scripts/install_kubernetes.sh .venv/kubernetes
	$(BIN)/pytest -m kubernetes tests/system/test_kubernetes.py

bench: $(BIN)/.installed
	$(BIN)/python benchmarks/run.py

proto: $(PROTOC)/.installed
	sh scripts/generate_protos.sh $(PROTOC)

docs: $(BIN)/.installed
	$(BIN)/python scripts/findings_page.py > docs/findings.md
	$(BIN)/muster schema > docs/job.schema.json
