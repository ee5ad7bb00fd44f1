# The environment lives outside the checkout, so that PyTorch is downloaded once.
VENV ?= $(HOME)/.cache/treadle/venv
PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CLANG_TIDY ?= clang-tidy-22
CLANG_FORMAT ?= clang-format-22
export PATH := $(VENV)/bin:$(PATH)
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
# With one compiler name and relative paths, pip and the presets share their ccache entries, across checkouts too.
export CXX
export CCACHE_BASEDIR ?= $(CURDIR)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
MAKEFLAGS += --no-print-directory

CPP_FILES = $(shell find include src python/binding tests examples bench -name '*.h' -o -name '*.cpp' -o -name '*.cu')

# The other .cu files are linted as the CUDA emulator compiles them.
NVCC_FILES = src/cuda/ptx/runtime.cu tests/cuda/transfer.cu
# NVIDIA's own wheels, because a system's toolkit is often too old for GCC 16.
CUDA_WHEELS ?= $(HOME)/.cache/treadle/cuda
CUDA_ROOT = $(CUDA_WHEELS)/nvidia/cu13
export CUDACXX = $(CUDA_ROOT)/bin/nvcc

.PHONY: demo test bench bench-native install test-cpp test-sanitized test-emulated test-cuda test-cuda-python fuzz \
  compile-commands lint format

demo: install
	python -m examples.demo

# One thread a worker, or idle threads spin on each other's cores. Tests of threading set their own count.
test: install
	OMP_NUM_THREADS=1 python -m pytest -n $(JOBS)

bench: install
	python -m bench $(SUITES)

bench-native: install
	cmake --preset cpp -DTREADLE_BENCH=ON
	cmake --build --preset cpp --target time_calls
	python -m bench.native $(SUITES)

# The build requirements are checked on every run, because a cached environment may predate one of them.
install: $(VENV)/bin/pip
	$(VENV)/bin/python -m pip install --quiet ninja 'scikit-build-core>=1.2' 'nanobind>=3.1,<4' 'apache-tvm-ffi>=0.1.16'
	python -m pip install --quiet --no-build-isolation --config-settings=build-dir=build/python '.[dev]'

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(CUDACXX):
	$(PYTHON) -m pip install --quiet --target $(CUDA_WHEELS) nvidia-cuda-nvdisasm \
	  'cuda-toolkit[cccl,crt,cublas,cudart,cuobjdump,nvcc,nvvm]>=13.5,<14'
	ln -s libcublas.so.13 $(CUDA_ROOT)/lib/libcublas.so
	ln -s libcublasLt.so.13 $(CUDA_ROOT)/lib/libcublasLt.so

test-cpp:
	cmake --workflow cpp
	cmake --install build/cpp --prefix build/installed
	tools/check-exports build/cpp/src/libtreadle.so
	cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=$(CURDIR)/build/installed
	cmake --build build/example
	build/example/sliding_window

test-sanitized:
	cmake --workflow sanitized

# On x86: a processor without AVX, one with AVX2 alone, and Arm.
test-emulated: test-cpp
	qemu-x86_64 -cpu Nehalem build/cpp/tests/cpp/treadle_tests --gtest_brief=1
	qemu-x86_64 -cpu Haswell build/cpp/tests/cpp/treadle_tests --gtest_brief=1
	cmake --workflow aarch64

# Compiles the kernels for sm_80 and sm_90, where a register spill is an error, and runs them on the emulator.
# It needs nvcc and Boost.Context, but no GPU.
test-cuda: $(CUDACXX)
	cmake --workflow cuda

# The Python tests of the operators on the CUDA emulator, and those of attention again with it as a Hopper.
emulator_tests = OMP_NUM_THREADS=1 PYTHONPATH=build/emulator/tests/cuda/emulator/python \
  python -m pytest -n $(JOBS) --backend=emulator tests/python/operators
test-cuda-python: install
	cmake --preset emulator
	cmake --build --preset emulator --target emulator_core
	$(emulator_tests)
	TREADLE_EMULATE_HOPPER=1 $(emulator_tests) -k 'attention or masked_storage or backward or dropout'

# Clang's tools use the standard library of the GCC that builds the project, wherever that is installed.
GCC_INSTALL_FLAG = --gcc-install-dir=$(abspath $(dir $(shell $(CXX) -print-libgcc-file-name)))

# Needs clang-22, libclang-rt-22-dev and libomp-22-dev.
FUZZ_SECONDS ?= 300
fuzz:
	cmake --preset fuzz -DCMAKE_CXX_FLAGS=$(GCC_INSTALL_FLAG)
	cmake --build --preset fuzz
	mkdir -p build/fuzz/corpus
	cd build/fuzz && tests/fuzz/fuzz_operators -max_len=512 -len_control=0 -timeout=60 -max_total_time=$(FUZZ_SECONDS) corpus

# Each clang-tidy run is a target, so that all share one job queue and `make tidy/FILE` checks one file.
tidy = $(CLANG_TIDY) --quiet --extra-arg=$(GCC_INSTALL_FLAG)
# For what the compilation database leaves out: $(call tidy_with_flags,file,flags) and $(call isa_flags,name).
tidy_with_flags = $(tidy) $(abspath $(1)) -- -std=c++23 -I$(CURDIR)/include -I$(CURDIR)/src $(2)
isa_flags = -DTREADLE_ISA=$(1) '-DTREADLE_ISA_HEADER="cpu/simd/$(1).h"'
TIDY_TARGETS = $(addprefix tidy/,$(filter-out %.h tests/fuzz/% $(NVCC_FILES),$(CPP_FILES))) \
  $(addprefix tidy-cuda/,$(NVCC_FILES) tests/cuda/primitives.cu) \
  $(addprefix tidy-portable/,src/cpu/compute/fp32.cpp $(wildcard tests/fuzz/*.cpp)) \
  $(if $(filter x86_64,$(shell uname -m)),tidy-avx2/src/cpu/compute/fp32.cpp)

compile-commands:
	@cmake --preset lint --log-level=WARNING

tidy/%: compile-commands
	@$(tidy) -p build/lint $*

tidy-portable/%:
	@$(call tidy_with_flags,$*,$(call isa_flags,portable))

tidy-avx2/%:
	@$(call tidy_with_flags,$*,$(call isa_flags,avx2) -march=x86-64-v3)

# These two checks take different `asm` statements for clones, and `__shared__` for dynamic initialization.
tidy-cuda/%: tidy += --checks=-bugprone-branch-clone,-bugprone-dynamic-static-initializers
tidy-cuda/%: $(CUDACXX)
	@$(call tidy_with_flags,$*,-x cuda --cuda-gpu-arch=sm_90 --cuda-path=$(CUDA_ROOT) -nocudalib \
	  -isystem $(CUDA_ROOT)/include/cccl -Wno-unknown-cuda-version)

lint: install
	ruff format --check
	ruff check
	mypy
	@$(CLANG_FORMAT) --dry-run --Werror $(CPP_FILES)
	@$(MAKE) --jobs=$(JOBS) --keep-going --output-sync $(TIDY_TARGETS)

format: install
	ruff format
	$(CLANG_FORMAT) -i $(CPP_FILES)
