# Each target sets up what it needs in .venv. With PYTHON=..., it uses that environment instead, installs
# only surekern into it, and needs no network.

ifeq ($(origin PYTHON),command line)
  environment =
  tools_path := $(PATH)
else
  PYTHON := $(CURDIR)/.venv/bin/python
  environment = $(foreach name,$(1),.venv/$(name).installed)
  tools_path := $(CURDIR)/.venv/bin:$(PATH)
endif
export PATH := $(tools_path)

# Only what this machine can run: its own GPUs from compute capability 8.0 on, or no CUDA at all.
gpus := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | sort -u | \
          awk '/^[0-9]+$$/ && $$1 >= 80 { printf "%s%s%s-real", separator, $$1, $$1 == 90 ? "a" : ""; separator = ";" }')
for_this_machine := $(if $(gpus),SUREKERN_CUDA_ARCHITECTURES="$(gpus)",SUREKERN_CUDA=OFF)
pip_build = --verbose --no-deps --no-index --no-build-isolation --config-settings=build-dir=build/$(1)
native_sources = $(shell find include cpp bindings tests -name '*.h' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.cu')

.PHONY: demo test install wheel lint format
.NOTPARALLEL:

demo: install
	$(PYTHON) -m surekern demo

test: install $(call environment,test)
	$(PYTHON) -m pytest --quiet $(PYTEST_FLAGS)

install: $(call environment,demo)
	$(for_this_machine) $(PYTHON) -m pip install --force-reinstall $(call pip_build,local) . 2>&1 | $(progress)

wheel: $(call environment,demo)
	SUREKERN_CUDA=ON $(PYTHON) -m pip wheel --wheel-dir dist $(call pip_build,wheel) . 2>&1 | $(progress)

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
