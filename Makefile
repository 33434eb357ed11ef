PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
DRAFT ?= examples/smollm2-135m-peagle
TUNING ?= conservative
SANITIZER ?= memcheck
SECTION ?= one_sequence
RESULTS ?= build/gpu
FUZZ ?= request_bodies model_output prompt_files export_archives artifacts
FUZZ_SECONDS ?= 600

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.specc-installed
ARTIFACT := build/demo.specc

# Compiling every dependency to bytecode takes minutes, so Python compiles and keeps only what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all test-arm test-gpu sanitize-gpu bench-gpu try-gpu census fuzz lint install

demo: install
	$(BIN)/specc compile "$(MODEL)" --draft "$(DRAFT)" -o $(ARTIFACT)
	$(BIN)/specc run $(ARTIFACT) "Why is the sky blue?" --max-tokens 96
	$(BIN)/specc bench $(ARTIFACT) --prompts examples/prompts.jsonl --max-tokens 64

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not slow"

test-slow: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m slow

test-all: install
	SPECC_TEST_ALL=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# Under QEMU, unless this CPU has the instructions.
test-arm: install
	SPECC_TEST_ALL=1 SPECC_TEST_ARM=1 $(BIN)/python -m pytest --numprocesses 2 -k neon tests/codegen tests/engine

# These use the Python and torch that are installed, and need no network.
GPU_TESTS = SPECC_TEST_GPU=1 SPECC_TEST_TUNING=$(TUNING) $(1) $(PYTHON) -m pytest --numprocesses logical --maxprocesses 16 -m gpu
# Other files may need packages that a GPU's machine lacks.
WITH_GPU_TESTS = tests/codegen $(shell grep -rlE "mark\.gpu|gpu_backend" tests --include "test_*.py" --exclude-dir codegen)
SANITIZE = compute-sanitizer --tool $(SANITIZER) --target-processes all --error-exitcode 1
KEEP = mkdir -p $(RESULTS) && bash -o pipefail -c '$(2) 2>&1 | tee $(RESULTS)/$(1).txt'

test-gpu:
	$(call KEEP,tests-$(TUNING),$(call GPU_TESTS) $(WITH_GPU_TESTS))

sanitize-gpu:
	$(call KEEP,$(SANITIZER)-$(TUNING),$(call GPU_TESTS,$(SANITIZE)) tests/codegen -k "not tvm")

bench-gpu:
	$(call KEEP,$(SECTION),PYTHONPATH=. $(PYTHON) benchmarks/gpu.py $(SECTION))

try-gpu:
	$(call KEEP,checkpoint,HF_HUB_OFFLINE=1 PYTHONPATH=. $(PYTHON) benchmarks/gpu_checkpoint.py "$(MODEL)" "$(DRAFT)" $(RESULTS))

census: install
	PYTHONPATH=tests $(BIN)/python -m census $(CENSUS)

fuzz: install
	$(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable ".[fuzz]"
	status=0; for each in $(FUZZ); do $(BIN)/python -m fuzz $$each build/fuzz $(FUZZ_SECONDS) || status=1; done; exit $$status

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt tests/upstream.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable ".[all]"
	$(BIN)/python -m pip install --no-compile --no-deps --requirement tests/upstream.txt
	touch $@
