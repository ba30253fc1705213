# Each target sets up what it needs: system packages, .venv and the build.
BIN := .venv/bin
BUILD := build/cmake
JOBS ?= $(shell nproc)
CMAKE_SETTINGS ?=  # Such as GRADKV_CUDA_ARCHITECTURES=90.
CXX_FILES = $(shell git ls-files '*.h' '*.cc' '*.cu')

.PHONY: build demo test bench bench-network deploy-check gpu-check lint format clean

build: .venv/ready
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/pip install --quiet --no-build-isolation --no-deps \
	  -Cbuild-dir=$(BUILD) -Ccmake.define.GRADKV_BUILD_TESTS=ON \
	  $(CMAKE_SETTINGS:%=-Ccmake.define.%) --editable .

.venv/ready: deploy/install-deps.sh deploy/requirements-dev.txt
	deploy/install-deps.sh
	python3 -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet -r deploy/requirements-dev.txt
	touch $@

demo: build
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node 2 client/examples/digits.py

test: build
	ctest --test-dir $(BUILD) -j $(JOBS) --output-on-failure --timeout 600
	$(BIN)/pytest -q

bench: build
	$(BIN)/python tests/bench/exchange.py

bench-network: build
	$(BIN)/python tests/bench/network.py

# Its tools have their own environment. `python` is still .venv's, which has gradkv and PyTorch.
deploy-check: build
	python3 -m venv build/deploy-tools
	build/deploy-tools/bin/pip install --quiet -r deploy/check/requirements.txt
	PATH="$(CURDIR)/$(BIN):$(CURDIR)/build/deploy-tools/bin:$$PATH" \
	  build/deploy-tools/bin/pytest -q -rs deploy/check

# The folder runs by itself, so it can be copied to a machine that has the GPU.
gpu-check: build
	rm -rf build/gpu-check
	cmake --install $(BUILD) --component gpu_check --prefix build/gpu-check >/dev/null
	$(BIN)/python build/gpu-check/check.py

lint: build
	deploy/install-deps.sh --dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	clang-format-22 --dry-run --Werror $(CXX_FILES)
	printf '%s\n' $(filter %.cc,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 clang-tidy-22 --quiet -p $(BUILD)

format: .venv/ready
	$(BIN)/ruff format .
	clang-format-22 -i $(CXX_FILES)

clean:
	rm -rf build
