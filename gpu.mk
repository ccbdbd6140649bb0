# Checks the CUDA kernels on a GPU, with whatever Python it is given and no network:
#     make gpu-check PYTHON=/path/to/python OUT=folder/for/logs
# ARGS goes to tools/gpu_check.py. docs/cuda.md describes the stages.

# A checkout is built for this machine's GPUs, or for just one if it has none. pip builds for all.
export TORCH_CUDA_ARCH_LIST ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),native,9.0)

PYTHON ?= python3
GPU_CHECK = $(PYTHON) tools/gpu_check.py $(if $(OUT),--out "$(OUT)") $(ARGS)

.PHONY: gpu-check gpu-build gpu-test gpu-sanitize gpu-bench gpu-compile

gpu-check:
	$(GPU_CHECK)

# These use what gpu-check or gpu-build left.
gpu-build:
	$(GPU_CHECK) build

gpu-test:
	$(GPU_CHECK) kernels tests sync

gpu-sanitize:
	$(GPU_CHECK) memcheck racecheck

gpu-bench:
	$(GPU_CHECK) bench-all

gpu-compile:
	$(GPU_CHECK) compile bench-inductor
