# Ray, TensorFlow, Grain and scikit-image have no builds for a later Python than this.
PINNED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(shell command -v $(PINNED_PYTHON) || echo python3)
BIN := .venv/bin
# CI adds ray and frameworks, which are large. Their tests skip without them.
TEST_EXTRAS ?= server,dev,text,vision,audio,video,delta,hub
# One more than there are cores, because tests often wait for a server.
TEST_PROCESSES ?= $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1)
comma := ,
# With frameworks comes transformers, in a directory of its own: see tests/requirements-trainers.txt.
TEST_DEPENDENCIES := .venv/installed-$(TEST_EXTRAS) \
	$(if $(filter frameworks,$(subst $(comma), ,$(TEST_EXTRAS))),.venv/trainers/installed)
# A command to run tests and benchmarks under, such as one that leaves them only loopback.
ISOLATE ?= $(if $(filter 0,$(shell id -u)),$(wildcard ../shared/loopback-only))

export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(PATH)

# The tests start hundreds of processes, which must not each compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-long test-equivalence lint protos tokenizers bench constraints

serve: .venv/installed-server
	$(BIN)/feedline serve examples/pipelines --data-root examples $(ARGS)

# A server's first start compiles the kernels. Otherwise every test process would.
test: $(TEST_DEPENDENCIES)
	$(ISOLATE) $(BIN)/python -c 'import feedline_server; feedline_server.embedded().close()'
	$(ISOLATE) $(BIN)/pytest --numprocesses=$(TEST_PROCESSES) $(ARGS)

# The tests marked `long`. Then the chaos, interrupt and load tests at full length, and with two workers.
test-long: $(TEST_DEPENDENCIES)
	LONG_TESTS=1 $(ISOLATE) $(BIN)/pytest -m long $(ARGS)
	LONG_TESTS=1 $(ISOLATE) $(BIN)/pytest -s tests/integration/test_chaos.py tests/client/test_interrupts.py tests/integration/test_load.py $(ARGS)
	LONG_TESTS=1 FEEDLINE_WORKERS=2 $(ISOLATE) $(BIN)/pytest -s tests/integration/test_chaos.py tests/integration/test_load.py \
		tests/server/service/test_security.py tests/server/service/transport/test_bulk_security.py $(ARGS)

# Compares the bytes, fingerprints and states of random graphs with those of the commit BASELINE.
test-equivalence: $(TEST_DEPENDENCIES)
	BASELINE=$(or $(BASELINE),HEAD) $(ISOLATE) $(BIN)/pytest tests/compatibility/test_equivalence.py $(ARGS)

lint: .venv/installed-$(TEST_EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: .venv-protos/installed
	.venv-protos/bin/python protos/generate.py

# Downloads the tokenizers that some tests and benchmarks use into the Hugging Face cache.
tokenizers: .venv/installed-$(TEST_EXTRAS)
	$(BIN)/hf download openai-community/gpt2 tokenizer.json
	for file in config.json special_tokens_map.json tokenizer.json tokenizer_config.json; do \
		$(BIN)/hf download HuggingFaceTB/SmolLM2-135M-Instruct $$file || exit; \
	done

bench: $(TEST_DEPENDENCIES) .venv-peers/installed tokenizers
	PYTHONPATH=$(CURDIR)/benchmarks $(ISOLATE) $(BIN)/python benchmarks/$(or $(SCRIPT),run).py $(ARGS)

# Pins the newest versions of everything that CI installs.
constraints: $(BIN)/python
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --all-extras --no-header --no-annotate pyproject.toml > constraints.txt

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("Feedline needs Python 3.14 or later: set PYTHON=")'
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

.venv/trainers/installed: tests/requirements-trainers.txt | $(BIN)/python
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --target $(@D) --requirement $<
	touch $@

.venv-protos/installed:
	$(PINNED_PYTHON) -m venv .venv-protos
	.venv-protos/bin/pip install --quiet grpcio-tools==1.75.1
	touch $@

.venv-peers/installed: benchmarks/requirements.txt
	$(PINNED_PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	touch $@
