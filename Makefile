# Each target sets up what it needs in .venv. With PYTHON=..., it uses that environment instead, installs
# only surekern into it, and needs no network (but for the first `make wheel`, which fetches a compiler).

ifeq ($(origin PYTHON),command line)
  environment =
  tools_path := $(PATH)
else
  PYTHON := $(CURDIR)/.venv/bin/python
  environment = $(foreach name,$(1),.venv/$(name).installed)
  tools_path := $(CURDIR)/.venv/bin:$(PATH)
endif
export PATH := $(tools_path)

# With ccache installed, every build and every clone shares compiled code.
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
export CMAKE_CUDA_COMPILER_LAUNCHER ?= $(CMAKE_CXX_COMPILER_LAUNCHER)
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1

# Only what this machine can run: its widest instruction set, and its own GPUs from compute capability 8.0 on.
gpus := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | sort -u | \
          awk '/^[0-9]+$$/ && $$1 >= 80 { printf "%s%s%s-real", separator, $$1, $$1 == 90 ? "a" : ""; separator = ";" }')
instruction_sets := SUREKERN_INSTRUCTION_SETS="$(or $(SUREKERN_INSTRUCTION_SETS),$(SUREKERN_CPU),native)"
for_this_machine := $(instruction_sets) $(if $(gpus),SUREKERN_CUDA_ARCHITECTURES="$(gpus)",SUREKERN_CUDA=OFF)
# A GPU that cannot be used must not pass as one that is absent.
require_gpu := $(if $(gpus),--require-gpu)
pip_build = --verbose --no-deps --no-index --no-build-isolation --config-settings=build-dir=build/$(1)
native_sources = $(shell find include cpp bindings tests -name '*.h' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.cu')

.PHONY: demo test test-arm test-models install wheel docs sanitize sanitize-cpu sanitize-gpu lint format
.NOTPARALLEL:

demo: install
	$(PYTHON) -m surekern demo

in_parallel = --numprocesses auto --maxprocesses 8 --dist loadfile
test: install $(call environment,test)
	$(PYTHON) -m pytest --quiet $(require_gpu) $(or $(PYTEST_FLAGS),$(in_parallel))

# The kernels' smaller tests run here, and each of their calls on an emulated Arm processor. They must reach
# every function.
kernel_tests = $(addprefix tests/,norm rope activation conv1d topp fmha cache scan)
test-arm: install $(call environment,test)
	cmake -S tests/cpp/arm -B build/arm -G Ninja -DSUREKERN_STRICT=ON
	cmake --build build/arm
	ctest --test-dir build/arm --output-on-failure --no-tests=error
	$(CXX) -std=c++17 -O1 -Iinclude -Icpp -fPIC -shared tests/cpp/arm/relay.cpp \
	  -DSUREKERN_SERVER_COMMAND='"qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/server"' -o build/arm/relay.so
	OMP_WAIT_POLICY=passive LD_PRELOAD=$(CURDIR)/build/arm/relay.so $(PYTHON) -m pytest --quiet --capture=sys \
	  -m "not needs_gpu" --hypothesis-profile=few $(or $(PYTEST_FLAGS),-k "sanitize or test_merge.py") $(kernel_tests)

test-models: install $(call environment,test)
	$(PYTHON) tests/compare_models.py $(MODELS)

install: $(call environment,demo)
	$(for_this_machine) $(PYTHON) -m pip install --force-reinstall $(call pip_build,local) . 2>&1 | $(progress)

# The wheel's compiler is conda-forge's, for glibc 2.28. Clones share one copy, or ccache could not serve them all.
CONDA ?= micromamba
processor := $(shell uname -m)
conda_platform := linux-$(processor:x86_%=%)
TOOLCHAIN ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/surekern/gcc12-glibc2.28-$(processor)
wheel_compiler = $(TOOLCHAIN)/bin/$(processor)-conda-linux-gnu-g++

wheel: $(call environment,demo wheel) $(TOOLCHAIN)/ready
	rm -rf build/manylinux/dist
	CXX=$(wheel_compiler) CUDAHOSTCXX=$(wheel_compiler) SUREKERN_CUDA=$(or $(SUREKERN_CUDA),ON) \
	  $(PYTHON) -m pip wheel --wheel-dir build/manylinux/dist $(call pip_build,manylinux) \
	  --config-settings=cmake.define.SUREKERN_MANYLINUX=ON . 2>&1 | $(progress)
	PATH="$(TOOLCHAIN)/bin:$$PATH" $(PYTHON) -m auditwheel repair --plat manylinux_2_28_$(processor) --only-plat \
	  --wheel-dir dist build/manylinux/dist/*.whl

# The compiler's `specs` file would write the toolchain's folder into every library's search path.
$(TOOLCHAIN)/ready:
	@command -v $(CONDA) >/dev/null || { echo "make wheel fetches its compiler with $(CONDA), which is not on the" \
	  "PATH. CONDA=conda or CONDA=mamba names another. 'pip wheel .' builds for this system without any." >&2; exit 1; }
	$(CONDA) create --quiet --yes --prefix $(TOOLCHAIN) --override-channels --channel conda-forge \
	  gxx_impl_$(conda_platform)=12.4 sysroot_$(conda_platform)=2.28 "libgomp>=15" patchelf
	rm $(TOOLCHAIN)/lib/gcc/*/*/specs
	touch $@

# ruff formats the reference's signatures.
docs: $(call environment,docs lint)
	rm -rf build/manual && mkdir -p build/manual && cp -r *.md docs examples build/manual
	NO_MKDOCS_2_WARNING=1 $(PYTHON) -m mkdocs build --strict

sanitize: sanitize-cpu $(if $(gpus),sanitize-gpu)

sanitized_tests = $(PYTHON) -m pytest --quiet $(PYTEST_FLAGS)
sanitizer_flags = -Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
# Python is not built for AddressSanitizer, so its runtime is preloaded, with the library whose `throw` it wraps.
# g++ misaligns AVX-512 vectors in the frames that it makes to find a use after return.
sanitize-cpu: export ASAN_OPTIONS = detect_leaks=0:allocator_may_return_null=1:detect_stack_use_after_return=0
sanitize-cpu: $(call environment,demo test)
	$(instruction_sets) SUREKERN_CUDA=OFF SUREKERN_STRICT=OFF $(PYTHON) -m pip install --upgrade \
	  --target build/sanitize/site $(call pip_build,sanitize) \
	  --config-settings=cmake.build-type=Sanitized --config-settings=build.targets=_core \
	  --config-settings=cmake.define.CMAKE_CXX_FLAGS="$(sanitizer_flags)" . 2>&1 | $(progress)
	LD_PRELOAD="$(foreach name,asan stdc++,$(shell $(CXX) -print-file-name=lib$(name).so))" CUDA_VISIBLE_DEVICES= \
	  PYTHONPATH=$(CURDIR)/build/sanitize/site:$$PYTHONPATH $(sanitized_tests) -m "sanitize and not needs_gpu" --capture=sys

# With its caching on, PyTorch would hide a stray access inside one large allocation. initcheck must see its
# kernels too, because they write our inputs. On a busy machine, the first CUDA call may be minutes away.
# racecheck is by far the slowest, and sees only shared memory, so it is spared what concerns the rest.
GPU_SANITIZERS = memcheck racecheck synccheck initcheck
sanitize-gpu: install $(call environment,test)
	for tool in $(GPU_SANITIZERS); do \
	  only_ours=$$([ $$tool = initcheck ] || echo --kernel-name kns=surekern); \
	  if [ $$tool = racecheck ]; then uncached= once=--call-once; else uncached=PYTORCH_NO_CUDA_MEMORY_CACHING=1 once=; fi; \
	  env $$uncached compute-sanitizer --tool $$tool --error-exitcode 1 --launch-timeout 600 $$only_ours \
	    $(sanitized_tests) --require-gpu -m "sanitize and needs_gpu" --hypothesis-profile=few $$once || exit; \
	done

# The type checker reads the stub that the build generates.
lint: install $(call environment,test lint)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	cp build/local/bindings/_core.pyi python/surekern/
	$(PYTHON) -m mypy
	clang-format --dry-run --Werror $(native_sources)

format: $(call environment,lint)
	$(PYTHON) -m ruff check --fix-only --quiet .
	$(PYTHON) -m ruff format --quiet .
	clang-format -i $(native_sources)

.venv/bin/python:
	python3 -m venv .venv
	$(PYTHON) -m pip install --quiet "pip>=23.1"

.venv/%.installed: requirements/%.txt | .venv/bin/python
	$(PYTHON) -m pip install --requirement $<
	touch $@

# pip shows the compiler's progress only in verbose mode, which also lists every installed file.
SHELL := bash
.SHELLFLAGS := -o pipefail -c
progress = grep --line-buffered -v -E '^ *(-- (Installing|Up-to-date)|Removing file|$$)'
