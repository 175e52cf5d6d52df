PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

NATIVE := $(shell find csrc tests -name '*.cpp' -o -name '*.h')
PACKAGED := $(filter csrc/%,$(NATIVE)) $(shell find src -name '*.py' -o -name '*.pyi')

BUILD := --quiet --no-build-isolation --config-settings=build-dir=build \
	--config-settings=cmake.define.TORCH_PJRT_WERROR=$(if $(CI),ON,OFF)
# `make test PJRT_DEVICE=CUDA` installs that plugin, and tests on it.
EXTRA := $(if $(filter CUDA cuda GPU gpu,$(PJRT_DEVICE)),cuda)$(if $(filter TPU tpu,$(PJRT_DEVICE)),tpu)
# Only one process at a time can use a TPU.
WORKERS := $(if $(filter tpu,$(EXTRA)),0,2)

.PHONY: install demo test test-full test-cuda-compile fuzz wheel test-wheel operators bench bench-scale lint format clean

install: .venv/installed $(EXTRA:%=.venv/extra-%)

.venv/tools: requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

# An editable install, whose objects stay in build/ so that the next one compiles only what changed.
.venv/installed: .venv/tools pyproject.toml CMakeLists.txt $(PACKAGED)
	@echo "Building torch-pjrt; the first time takes a few minutes."
	$(BIN)/pip install $(BUILD) --no-deps --editable .
	touch $@

.venv/extra-%: pyproject.toml | .venv/installed
	$(BIN)/pip install $(BUILD) --editable '.[$*]'
	touch $@

demo: install
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/train_language_model.py

# Apart from the other packages, since JAX would try to start it.
.venv/cuda-compiler: | .venv/tools
	$(BIN)/pip install --quiet --no-deps --target $@.part jax-cuda13-pjrt==0.12.1 nvidia-cuda-nvcc nvidia-nvvm
	mv $@.part $@

test-cuda-compile: install .venv/cuda-compiler
	PYTHONPATH=tests $(BIN)/python -m support.abacus --numprocesses auto tests/conformance tests/test_training.py

test: install .venv/cuda-compiler
	$(BIN)/pytest --numprocesses $(WORKERS)

test-full: install .venv/cuda-compiler
	TORCH_PJRT_TEST_FULL=1 $(BIN)/pytest --numprocesses auto

fuzz: install
	PYTHONPATH=tests $(BIN)/python -m fuzz --jobs $(shell nproc) $(FUZZ)

wheel: install
	rm -rf dist
	$(BIN)/pip wheel $(BUILD) --no-deps --wheel-dir dist .

test-wheel: wheel
	PYTHON=$(BIN)/python tools/check_install.sh dist/*.whl

operators: install
	PYTHONPATH=tests $(BIN)/python tests/conformance/report.py

bench: install
	$(BIN)/python benchmarks/jobs.py
	$(BIN)/python benchmarks/steps.py --chart build/steps.svg
	$(BIN)/python benchmarks/steps.py training --chart build/architectures.svg
	$(BIN)/python benchmarks/steps.py inference
	$(BIN)/python benchmarks/steps.py pretrained
	$(BIN)/python benchmarks/steps.py encoder
	$(BIN)/python benchmarks/decoding.py
	$(BIN)/python benchmarks/depth.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/spmd.py
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/collectives.py

# It needs root, for network namespaces.
bench-scale: install
	PYTHONPATH=tests $(BIN)/python tests/distributed/scale.py

lint: install
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python tools/tidy.py

format: .venv/tools
	$(BIN)/clang-format -i $(NATIVE)
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format

clean:
	rm -rf build dist .venv
