# Checks the CUDA kernels on a GPU, with whatever Python it is given and no network:
#     make gpu-check PYTHON=/path/to/python
# Each stage also runs alone. The last three use what gpu-build left.

# A checkout is built for this machine's GPUs, or for one if it has none: each takes a minute or two.
export TORCH_CUDA_ARCH_LIST ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),native,9.0)

PYTHON ?= python3
COMPUTE_SANITIZER ?= compute-sanitizer
GPU_PYTHON = "$$($(PYTHON) -c 'import sys; print(sys.executable)')"

# Without torch's cache each tensor is an allocation of its own, whose bounds memcheck knows.
GPU_SANITIZE = PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(COMPUTE_SANITIZER) --error-exitcode 1 \
	--report-api-errors no --kernel-name kns=dnnl_norm
GPU_SUBSET = $(PYTHON) -m pytest -q --backend cuda -m "not large" tests/cuda/test_cuda_kernels.py

.PHONY: gpu-check gpu-build gpu-test gpu-sanitize gpu-bench

# One after another even under -j, so that nothing disturbs the benchmark.
gpu-check:
	for stage in build test sanitize bench; do \
		$(MAKE) -f $(firstword $(MAKEFILE_LIST)) gpu-$$stage PYTHON="$(PYTHON)" || exit; \
	done

# Builds in place, but from a folder without pyproject.toml, which setuptools before 77 rejects.
gpu-build:
	mkdir -p build/gpu
	ln -sf ../../csrc ../../torch_dnnl_norm build/gpu/
	DNNL_NORM_CUDA=1 env -C build/gpu $(GPU_PYTHON) ../../setup.py build_ext --inplace

gpu-test:
	$(PYTHON) -m pytest -q --backend cuda -m gpu

gpu-sanitize:
	$(GPU_SANITIZE) --tool memcheck $(GPU_SUBSET)
	$(GPU_SANITIZE) --tool racecheck $(GPU_SUBSET) -k "float32 or bfloat16"

gpu-bench:
	$(PYTHON) -m benchmarks layers lrn --device cuda
