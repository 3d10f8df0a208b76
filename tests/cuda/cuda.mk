# The CUDA kernels' checks: see csrc/cuda/README.md. They need nvcc, and all but check-gpu need no card.
CUDA_TORCH ?= 2.14.1
CUDA_VENV ?= .venv-cuda

.PHONY: test-cuda cuda-short cuda-full cuda-slow cuda-mutants check-gpu cuda-tools emulator

test-cuda: cuda-$(or $(PART),short)

# The tests that exercise kernels through the `device` fixture. CI has time for the first ones.
SHORT_KERNEL_TESTS := tests/cuda/test_paths.py tests/kernels/test_mod_relu.py
MORE_KERNEL_TESTS := tests/dispatch/test_inplace.py \
	$(patsubst %,tests/kernels/test_%.py,accuracy gradients layouts running_statistics ops packings) \
	$(patsubst %,tests/kernels/test_per_sample_%.py,accuracy gradients layouts) \
	tests/kernels/test_determinism.py tests/kernels/test_scratch.py tests/layers/test_modules.py
KERNEL_TESTS := $(SHORT_KERNEL_TESTS) $(MORE_KERNEL_TESTS)
GPU_TESTS := $(KERNEL_TESTS) tests/dispatch/test_compile.py \
	tests/layers/test_per_sample.py tests/dispatch/test_per_sample.py \
	tests/dispatch/test_fast_path.py tests/dispatch/test_choice.py \
	tests/dispatch/test_watchers.py tests/dispatch/test_missing_memory.py

CUDA_RUN := $(CUDA_VENV)/bin/python
ON_EMULATOR = PYTHONPATH=$(CURDIR)/build/emulated $(call IN_PARALLEL,$(CUDA_RUN)) --emulated

cuda-tools:
	$(MAKE) --no-print-directory VENV=$(CUDA_VENV) TORCH=$(CUDA_TORCH) $(CUDA_VENV)/.cuda-tools

$(VENV)/.cuda-tools: $(VENV)/.torch-$(TORCH) tests/cuda/cuda.mk
	$(RUN) -m pip install --quiet torch==$(TORCH) pytest pytest-timeout pytest-xdist hypothesis \
		safetensors 'nvidia-cuda-cuobjdump==13.*' 'nvidia-cuda-nvdisasm==13.*'
	touch $@

emulator: cuda-tools
	$(CUDA_RUN) -m tests.cuda.emulation build/emulated

# $(call check_binary,architecture,options). The CPU binary is the checkout's, which suits any torch.
define check_binary
	@TORCH_CUDA_ARCH_LIST=$(1)+PTX COMPLEXNORM_CUDA=1 $(CUDA_RUN) -m tests.cuda.binary --quiet \
		build -b build/cuda-$(1) --build-lib build/cuda-$(1)/package | $(PROGRESS)
	cp python/complexnorm/_cpu*.so build/cuda-$(1)/package/complexnorm
	TORCH_CUDA_ARCH_LIST=$(1)+PTX PYTHONPATH=$(CURDIR)/build/cuda-$(1)/package $(CUDA_RUN) -m pytest \
		$(ARGS) $(2) tests/cuda/test_binary.py tests/cuda/test_machine_code.py
endef

cuda-short: build emulator
	$(call check_binary,9.0)
	@echo The tests of check-gpu need no other packages than it asks for:
	@$(CUDA_RUN) -m pytest --collect-only -q --on-device=cpu $(GPU_TESTS) | tail -n 3
	$(call IN_PARALLEL,$(CUDA_RUN)) --on-device=cpu tests/cuda/test_streams.py
	$(ON_EMULATOR) $(ARGS) $(SHORT_KERNEL_TESTS) \
		tests/cuda/test_check.py tests/cuda/test_emulator.py tests/cuda/test_traffic.py \
		tests/cuda/test_per_sample_traffic.py tests/cuda/test_mutations.py

cuda-full: build emulator
	$(call check_binary,7.5,-k 'not test_schedule')
	$(call check_binary,8.0)
	$(call check_binary,8.9)
	$(call check_binary,12.0,-k 'not test_schedule')
	$(ON_EMULATOR) $(ARGS) $(MORE_KERNEL_TESTS) tests/distributed/test_sync.py

cuda-slow: emulator
	$(ON_EMULATOR) $(ARGS) -m slow $(KERNEL_TESTS)

# Each worker builds the mutants for itself.
cuda-mutants: cuda-tools
	$(call IN_PARALLEL,$(CUDA_RUN)) $(ARGS) -m slow tests/cuda/test_mutations.py

# Unless the caller has named a PYTHON, a rehearsal gets one with only the packages of the check.
ifeq ($(filter --rehearse,$(ARGS)) $(origin PYTHON),--rehearse file)
check-gpu: cuda-tools
check-gpu: CHECK_RUN := $(CUDA_RUN)
else
# This installs nothing. PATH is reset so that PYTHON is the caller's, not the one in .venv.
check-gpu: PATH := $(patsubst $(abspath $(VENV))/bin:%,%,$(PATH))
check-gpu: CHECK_RUN := $(PYTHON)
endif
check-gpu:
	@$(CHECK_RUN) -m tests.cuda.check $(ARGS) $(GPU_TESTS)
