# The oldest and the newest torch, each a CUDA build of several gigabytes, in build/torch-VERSION.
OLDEST_TORCH := 2.11.0
NEWEST_TORCH := 2.16.0

.PHONY: oldest-torch newest-torch install-cpu install-cuda install-cuda-pip install-newest-torch
.PHONY: install-oldest-torch test-install

test-install: install-$(or $(PART),cpu)

# $(call with_torch,version,stamps)
with_torch = $(MAKE) --no-print-directory VENV=build/torch-$(1) TORCH=$(1) \
	$(addprefix build/torch-$(1)/,.torch-$(1) $(2))

oldest-torch:
	$(call with_torch,$(OLDEST_TORCH),.extra-examples .extra-test)

newest-torch:
	$(call with_torch,$(NEWEST_TORCH),.extra-examples .extra-test)

INSTALL_TESTS = $(RUN) -m pytest -m slow --durations 5 $(ARGS)
CUDA_INSTALLS := tests/install/test_cuda_installs.py
# It compiles for every card that torch supports, which takes as long as the others together.
BARE_PIP := $(CUDA_INSTALLS)::test_pip_fetches_a_compiler_and_covers_the_cards_of_torch

install-cpu install-cuda install-cuda-pip: build $(VENV)/.extra-test

install-cpu:
	$(INSTALL_TESTS) tests/install --ignore $(CUDA_INSTALLS)

install-cuda:
	$(INSTALL_TESTS) $(CUDA_INSTALLS) --deselect $(BARE_PIP)

install-cuda-pip:
	$(INSTALL_TESTS) $(BARE_PIP)

# The tests of `test` and `test-integration` on the newest torch, with a wheel from the oldest.
install-newest-torch: oldest-torch newest-torch
	COMPLEXNORM_CUDA=0 build/torch-$(OLDEST_TORCH)/bin/python -m pip install --quiet --upgrade \
		--no-deps --target build/from-wheel .
	PYTHONPATH=$(CURDIR)/build/from-wheel \
		$(call IN_PARALLEL,build/torch-$(NEWEST_TORCH)/bin/python) --dist loadfile $(ARGS)

# The tests of `test` and `check-gpu` on the oldest torch. Only the fast path is built for it.
install-oldest-torch: build oldest-torch
	$(call IN_PARALLEL,build/torch-$(OLDEST_TORCH)/bin/python) -m "not integration and not slow" $(ARGS)
	$(call IN_PARALLEL,build/torch-$(OLDEST_TORCH)/bin/python) -m integration $(ARGS) $(GPU_TESTS)
