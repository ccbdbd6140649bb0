# `make demo` and `make test` work on a fresh clone. docs/development.md describes the rest.

PYTHON ?= python3
VENV ?= .venv
# An extra requirement for the environment, such as TORCH=torch==2.11.0.
TORCH ?=
BIN := $(abspath $(VENV))/bin
# ninja comes from the environment, and ccache is used where the system has it.
RUN := PATH="$(BIN):/usr/lib/ccache:$$PATH"
PYTEST = $(RUN) python -m pytest -q
# Two workers, each with whole files. Threads that spin while they wait would starve the other.
WORKERS ?= 2
PARALLEL_PYTEST = OMP_WAIT_POLICY=passive $(PYTEST) -n $(WORKERS) --dist loadfile
# Python compiles what it imports, which is a small part of what is installed. It must keep the
# result, or each process that a test starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --no-compile
CONDA_CREATE := micromamba create --quiet --yes --override-channels --channel conda-forge
BUILD := tools/build_libraries.py
SOURCES := $(shell find csrc -type f) $(BUILD) torch_dnnl_norm/_core/operator_build.py setup.py \
	pyproject.toml
CXX_FILES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# Copies the working tree to $(1), to be built another way.
COPY_TREE = mkdir -p $(1) && git ls-files -co --exclude-standard | tar -cf - -T - | tar -xf - -C $(1)

.PHONY: build demo demo-kernels test bench lint sanitize fuzz fuzz-calls fuzz-programs test-huge \
	test-portable test-clang test-install test-concurrency test-onednn test-pythons \
	test-oldest-torch test-newest-torch

build: $(VENV)/.built

$(VENV)/.demo: requirements-demo.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -r requirements-demo.txt $(TORCH)
	touch $@

$(VENV)/.ready: $(wildcard requirements-*.txt)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -r requirements-dev.txt $(TORCH)
	touch $(VENV)/.demo $@

$(VENV)/.built: $(VENV)/.ready $(SOURCES)
	$(RUN) pip install --no-build-isolation --no-deps --editable .
	touch $@

# The kernels need no torch, so they compile while pip installs it. The demo builds only those that
# this machine will run.
demo:
	$(MAKE) --no-print-directory -j2 $(VENV)/.demo demo-kernels
	$(RUN) python $(BUILD) ops $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),cuda)
	$(RUN) PYTHONPATH=. python examples/train_digits.py

demo-kernels:
	nice $(PYTHON) $(BUILD) cpu_native

test: build
	$(PARALLEL_PYTEST) $(ARGS)

bench: build
	$(RUN) python -m benchmarks $(or $(ARGS),layers lrn tiny)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy

MASK_TESTS := $(addprefix tests/statistics/test_masks.py::test_,every_activation shapes \
	any_order_of_axes_mode_and_choice_of_gradients fewer_than_two_positions)
KERNEL_TESTS := tests/batch_norm/test_batch_norm.py tests/lrn tests/primitives/test_primitives.py \
	tests/group_norm/test_group_norm.py tests/operators/test_errors.py tests/operators/test_fuzz.py $(MASK_TESTS) \
	$(addprefix tests/batch_norm/test_prelu.py::test_,every_kind_of_call shapes)

SANITIZERS := -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all
# Instrumenting the fully inlined kernels takes several times as long as running them as calls.
NO_INLINING := -fno-inline -Dalways_inline=unused
SANITIZE ?= cpu_native
sanitize: build
	$(call COPY_TREE,build/sanitize)
	rm -rf build/sanitize/torch_dnnl_norm/_lib
	mkdir build/sanitize/torch_dnnl_norm/_lib
	cp -R torch_dnnl_norm/_lib/csrc torch_dnnl_norm/_lib/ops.* build/sanitize/torch_dnnl_norm/_lib
	cd build/sanitize && DNNL_NORM_FLAGS="-O1 $(NO_INLINING) $(SANITIZERS)" \
		$(RUN) python $(BUILD) $(SANITIZE)
	cd build/sanitize && DNNL_NORM_POOL=0 ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(PARALLEL_PYTEST) --capture=sys -k "not cuda" $(KERNEL_TESTS)

FUZZ_CALLS ?= 100000
FUZZ_PROGRAMS ?= 20000
fuzz: fuzz-calls fuzz-programs

fuzz-calls: build
	$(RUN) PYTHONPATH=tests python -m support.fuzzer --calls $(FUZZ_CALLS)

fuzz-programs: build
	$(RUN) PYTHONPATH=tests python -m support.program_fuzzer --programs $(FUZZ_PROGRAMS)
	$(RUN) PYTHONPATH=tests python -m support.recompute_fuzzer --programs $(FUZZ_PROGRAMS)
	$(RUN) PYTHONPATH=tests python -m support.write_fuzzer --programs $$(($(FUZZ_PROGRAMS) / 2))
	$(RUN) PYTHONPATH=tests python -m support.compiled_recompute_fuzzer \
		--programs $$(($(FUZZ_PROGRAMS) / 50))

test-huge: build
	$(PYTEST) tests/proofs/test_huge.py

test-portable: build
	$(PYTEST) tests/proofs/test_portable.py tests/proofs/test_aarch64.py

CLANG_LIBRARIES ?= cpu_native
test-clang: $(VENV)/.ready
	$(call COPY_TREE,build/clang)
	cd build/clang && CC=clang CXX=clang++ $(RUN) python $(BUILD) ops $(CLANG_LIBRARIES)
	cd build/clang && $(PARALLEL_PYTEST) -k "not cuda" $(KERNEL_TESTS) \
		tests/operators/test_autograd.py tests/operators/test_concurrency.py

test-install: $(VENV)/.ready
	$(INSTALL) uv auditwheel patchelf
	$(PYTEST) tests/proofs/test_install.py $(ARGS)

test-concurrency: build
	$(PYTEST) tests/operators/test_concurrency.py

# The tests' default oneDNN is Intel's wheel of 3.2. This one needs its own libstdc++.
ONEDNN := $(abspath build/onednn)
$(ONEDNN)/lib/libdnnl.so:
	$(CONDA_CREATE) --prefix $(ONEDNN) "onednn=3.13.*=omp*"

test-onednn: build $(ONEDNN)/lib/libdnnl.so
	DNNL_LIBRARY=$(ONEDNN)/lib/libdnnl.so LD_PRELOAD=$(ONEDNN)/lib/libstdc++.so.6 \
		$(PYTEST) -k "not cuda" tests/primitives/test_onednn.py \
		tests/group_norm/test_groups_against_onednn.py

# For a CI machine without a CUDA toolkit.
build/cuda/bin/nvcc:
	$(CONDA_CREATE) --prefix $(abspath build/cuda) "cuda-nvcc-impl=13.0.*"

# The converter reads source and bytecode, so it is tested on the oldest and the newest Python.
PYTHONS ?= 3.10 3.14
ENVIRONMENTS ?= $(abspath build)
SITE := lib/python3.??/site-packages
test-pythons: $(addprefix test-python-,$(PYTHONS))

# Torch's CUDA libraries are the same for every Python, and take 3 GB, so they are linked to. Triton
# is for GPUs only: its record alone keeps pip from fetching it.
.PRECIOUS: $(ENVIRONMENTS)/python%/.ready
$(ENVIRONMENTS)/python%/.ready: requirements-converter.txt | $(VENV)/.ready
	rm -rf $(@D)
	$(CONDA_CREATE) --prefix $(@D) python=$* pip
	find $(VENV)/$(SITE) -maxdepth 1 '(' -name 'nvidia*' -o -name 'triton-*.dist-info' ')' \
		-exec cp -al -t $(@D)/$(SITE) {} +
	$(@D)/bin/pip install --quiet --no-compile --root-user-action=ignore \
		-r requirements-converter.txt
	touch $@

# The kernel libraries serve any Python. The first import compiles the operator layer. The file that
# is left out takes half of the time, and its subject is the kind of norm and not the source.
test-python-%: export TORCH_EXTENSIONS_DIR = $(ENVIRONMENTS)/python$*/extensions
test-python-%: private RUN = PATH="$(ENVIRONMENTS)/python$*/bin:$(BIN):$$PATH"
test-python-%: build $(ENVIRONMENTS)/python%/.ready
	$(PARALLEL_PYTEST) --backend default tests/convert --ignore tests/convert/test_group_models.py \
		$(ARGS)

# The oldest torch that we claim. All else comes from the usual environment, even CUDA's libraries,
# which this torch loads but the tests do not use.
OLDEST := $(ENVIRONMENTS)/torch2.11
$(OLDEST)/.ready: | $(VENV)/.ready
	rm -rf $(@D)
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --no-deps "torch==2.11.*" "torchvision==0.26.*"
	usual=$$(realpath $(VENV)/$(SITE)) && cd $(@D)/$(SITE) && \
		echo $$usual > usual.pth && ln -s $$usual/nvidia nvidia
	touch $@

# The quick tests that lean most on torch's internals. On this torch `detach` looks like a custom
# Function, so its tensor is stored, and the tests that expect a rebuild after it are left out.
OLDEST_TESTS ?= tests/package/test_structure.py tests/pool/test_scopes.py \
	$(addprefix tests/recompute/test_,compact.py compiled.py recipes.py recompute.py) \
	-k "not (whole_models or on_ranks or ddp or random_programs or inductor or a_compiled_model \
	or long_chain or own_samples or detached or a_mode_has_changed)"
test-oldest-torch: export TORCH_EXTENSIONS_DIR = $(OLDEST)/extensions
test-oldest-torch: private RUN = PYTHONPATH=$(CURDIR) PATH="$(OLDEST)/bin:$(BIN):$$PATH"
test-oldest-torch: build $(OLDEST)/.ready
	$(RUN) python -m torch_dnnl_norm
	$(PARALLEL_PYTEST) --backend default $(OLDEST_TESTS) $(ARGS)

test-newest-torch:
	$(call COPY_TREE,build/newest-torch)
	$(MAKE) -C build/newest-torch test

-include gpu.mk
