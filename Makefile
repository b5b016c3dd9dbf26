# Every target sets up what it needs, under .venv and build.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
BUILD := build/dev
PIP := $(VENV)/bin/python -m pip install --quiet -c requirements/constraints.txt
CXX_FILES := $(wildcard csrc/*/*.h csrc/*/*.cpp tests/cpp/*.h tests/cpp/*.cpp)
export PATH := $(VENV)/bin:$(PATH)

.PHONY: demo test test-quick test-cpp test-install lint format core clean

demo: core
	$(VENV)/bin/python examples/demo.py

test: test-cpp $(VENV)/dev.stamp
	$(VENV)/bin/python -m pytest

test-quick: test-cpp $(VENV)/dev.stamp
	$(VENV)/bin/python -m pytest -m "not slow"

test-cpp: core
	$(VENV)/bin/cmake --build $(BUILD) --target core_tests
	$(BUILD)/core_tests

test-install: $(VENV)/dev.stamp
	tests/install/packages.sh
	tests/install/sdk_tensorflow.sh
	tests/install/sdk_torch.sh

lint: core $(VENV)/dev.stamp
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)
	echo $(wildcard csrc/*/*.cpp) | xargs -n 1 -P 2 $(VENV)/bin/clang-tidy --quiet -p $(BUILD)

format: $(VENV)/dev.stamp
	$(VENV)/bin/ruff check --fix-only .
	$(VENV)/bin/ruff format .
	$(VENV)/bin/clang-format -i $(CXX_FILES)

# Builds the native module, incrementally, into the package's own directory.
core: $(BUILD)/build.ninja
	$(VENV)/bin/cmake --build $(BUILD) --target _core
	$(VENV)/bin/cmake --install $(BUILD) --prefix $(CURDIR) > /dev/null

$(BUILD)/build.ninja: $(VENV)/build.stamp
	$(VENV)/bin/cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	  -DCKPTSTORE_TESTS=ON -DCKPTSTORE_WERROR=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  -DPython_EXECUTABLE=$(VENV)/bin/python \
	  -Dpybind11_DIR="$$($(VENV)/bin/python -m pybind11 --cmakedir)"

# The checkout goes on the environment's path, with the command that an install would provide.
$(VENV)/build.stamp: requirements/build.txt requirements/constraints.txt
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(PIP) -r requirements/build.txt
	echo $(CURDIR) > "$$($(VENV)/bin/python -c \
	  'import sysconfig; print(sysconfig.get_path("purelib"))')/ckptstore.pth"
	printf '#!/bin/sh\nexec "%s" -m ckptstore "$$@"\n' $(VENV)/bin/python > $(VENV)/bin/ckptstore
	chmod +x $(VENV)/bin/ckptstore
	touch $@

$(VENV)/dev.stamp: $(VENV)/build.stamp requirements/dev.txt
	$(PIP) -r requirements/dev.txt
	touch $@

clean:
	rm -rf build dist ckptstore/_core.*.so
