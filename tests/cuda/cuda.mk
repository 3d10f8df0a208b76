# The CUDA kernels' checks: see docs/cuda.md. They need nvcc, and all but check-gpu need no card.
CUDA_TORCH ?= 2.14.1
CUDA_VENV ?= .venv-cuda

.PHONY: test-cuda test-cuda-full check-gpu cuda-tools

# The tests that exercise kernels through the `device` fixture.
KERNEL_TESTS := tests/cuda/test_paths.py tests/routes/test_inplace.py \
	tests/recompute/test_random_programs.py tests/recompute/test_layers.py \
	$(patsubst %,tests/kernels/test_%.py,accuracy gradients layouts running_statistics ops packings) \
	$(patsubst %,tests/kernels/test_per_sample_%.py,accuracy gradients layouts)
MORE_KERNEL_TESTS := tests/kernels/test_determinism.py tests/kernels/test_scratch.py \
	tests/layers/test_modules.py
GPU_TESTS := $(KERNEL_TESTS) $(MORE_KERNEL_TESTS) tests/routes/test_compile.py \
	tests/layers/test_per_sample.py tests/routes/test_per_sample.py \
	tests/routes/test_choice.py tests/routes/test_watchers.py

CUDA_RUN := $(CUDA_VENV)/bin/python
ON_EMULATOR := PYTHONPATH=$(CURDIR)/build/emulated $(CUDA_RUN) -m pytest --emulated

cuda-tools:
	$(MAKE) --no-print-directory VENV=$(CUDA_VENV) TORCH=$(CUDA_TORCH) $(CUDA_VENV)/.cuda-tools

$(VENV)/.cuda-tools: $(VENV)/.torch-$(TORCH)
	$(RUN) -m pip install --quiet torch==$(TORCH) pytest pytest-timeout hypothesis safetensors \
		'nvidia-cuda-cuobjdump==13.*' 'nvidia-cuda-nvdisasm==13.*'
	touch $@

test-cuda: export TORCH_CUDA_ARCH_LIST := 8.0;9.0+PTX
test-cuda: cuda-tools
	COMPLEXNORM_CUDA=1 $(CUDA_RUN) setup.py --quiet build -b build/cuda --build-lib build/cuda/package
	PYTHONPATH=$(CURDIR)/build/cuda/package $(CUDA_RUN) -m pytest $(ARGS) \
		tests/cuda/test_binary.py tests/cuda/test_machine_code.py
	$(CUDA_RUN) -m tests.cuda.emulation build/emulated
	$(ON_EMULATOR) $(ARGS) \
		tests/cuda/test_emulator.py tests/cuda/test_traffic.py tests/cuda/test_mutations.py \
		$(KERNEL_TESTS)

test-full: test-cuda-full
test-cuda-full: test-cuda
	$(ON_EMULATOR) $(ARGS) $(MORE_KERNEL_TESTS) tests/distributed/test_sync.py
	$(ON_EMULATOR) $(ARGS) -m slow $(KERNEL_TESTS) tests/cuda/test_mutations.py

# A rehearsal runs in the project's own environment, unless the caller has named a PYTHON.
ifeq ($(filter --rehearse,$(ARGS)) $(origin PYTHON),--rehearse file)
check-gpu: $(VENV)/.extra-test
check-gpu: CHECK_RUN := $(RUN)
else
# This installs nothing. PATH is reset so that PYTHON is the caller's, not the one in .venv.
check-gpu: PATH := $(patsubst $(abspath $(VENV))/bin:%,%,$(PATH))
check-gpu: CHECK_RUN := $(PYTHON)
endif
check-gpu:
	@$(CHECK_RUN) -m tests.gpu_check $(ARGS) $(GPU_TESTS)
