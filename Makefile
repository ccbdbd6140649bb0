# `make demo` and `make test` work on a fresh clone. docs/development.md describes the rest.

PYTHON ?= python3
VENV ?= .venv
# An extra requirement for the environment, such as TORCH=torch==2.11.0.
TORCH ?=
BIN := $(abspath $(VENV))/bin
# ninja comes from the environment, and ccache is used where the system has it.
RUN := PATH="$(BIN):/usr/lib/ccache:$$PATH"
PYTEST := $(RUN) python -m pytest -q
SOURCES := $(shell find csrc -type f) setup.py pyproject.toml
CXX_FILES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# Copies the working tree to $(1), to be built another way.
COPY_TREE = mkdir -p $(1) && git ls-files -co --exclude-standard | tar -cf - -T - | tar -xf - -C $(1)

.PHONY: build demo test bench lint sanitize fuzz test-huge test-portable test-install \
	test-concurrency test-onednn test-oldest-torch test-newest-torch

build: $(VENV)/.built

$(VENV)/.ready: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt $(TORCH)
	touch $@

$(VENV)/.built: $(VENV)/.ready $(SOURCES)
	$(RUN) pip install --no-build-isolation --no-deps --editable .
	touch $@

demo: build
	$(RUN) python examples/train_digits.py

test: build
	$(PYTEST) $(ARGS)

bench: build
	$(RUN) python -m benchmarks $(or $(ARGS),layers lrn tiny)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy

SANITIZERS := -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all
sanitize: $(VENV)/.ready
	$(call COPY_TREE,build/sanitize)
	cd build/sanitize && DNNL_NORM_CUDA=0 DNNL_NORM_FLAGS="-O1 $(SANITIZERS)" \
		$(RUN) python setup.py --quiet build_ext --inplace
	cd build/sanitize && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(PYTEST) --capture=sys -k "not cuda" tests/batch_norm/test_batch_norm.py tests/lrn \
		tests/primitives/test_primitives.py tests/operators/test_errors.py tests/operators/test_fuzz.py

fuzz: build
	$(RUN) PYTHONPATH=tests python -m support.fuzzer --calls 100000

test-huge: build
	$(PYTEST) tests/proofs/test_huge.py

test-portable: build
	$(PYTEST) tests/proofs/test_portable.py

test-install: $(VENV)/.ready
	$(PYTEST) tests/proofs/test_install.py

test-concurrency: build
	$(PYTEST) tests/operators/test_concurrency.py

# The tests' default oneDNN is Intel's wheel of 3.2. This one needs its own libstdc++.
ONEDNN := $(abspath build/onednn)
$(ONEDNN)/lib/libdnnl.so:
	micromamba create --quiet --yes --prefix $(ONEDNN) --override-channels --channel conda-forge \
		"onednn=3.13.*=omp*"

test-onednn: build $(ONEDNN)/lib/libdnnl.so
	DNNL_LIBRARY=$(ONEDNN)/lib/libdnnl.so LD_PRELOAD=$(ONEDNN)/lib/libstdc++.so.6 \
		$(PYTEST) -k "not cuda" tests/primitives/test_onednn.py

test-oldest-torch:
	$(call COPY_TREE,build/oldest-torch)
	$(MAKE) -C build/oldest-torch test TORCH="torch==2.11.*"

test-newest-torch:
	$(call COPY_TREE,build/newest-torch)
	$(MAKE) -C build/newest-torch test

-include gpu.mk
