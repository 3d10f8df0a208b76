# The oldest and the newest torch, each a CUDA build of several gigabytes, in build/torch-VERSION.
OLDEST_TORCH := 2.11.0
NEWEST_TORCH := 2.16.0

.PHONY: oldest-torch newest-torch test-newest-torch

# $(call with_torch,version,stamps)
with_torch = $(MAKE) --no-print-directory VENV=build/torch-$(1) TORCH=$(1) \
	$(addprefix build/torch-$(1)/,.torch-$(1) $(2))

oldest-torch:
	$(call with_torch,$(OLDEST_TORCH))

newest-torch:
	$(call with_torch,$(NEWEST_TORCH),.extra-examples .extra-test)

# The whole suite on the newest torch, with a wheel that was built on the oldest.
test-full: test-newest-torch
test-newest-torch: oldest-torch newest-torch
	COMPLEXNORM_CUDA=0 build/torch-$(OLDEST_TORCH)/bin/python -m pip install --quiet --upgrade \
		--no-deps --target build/from-wheel .
	PYTHONPATH=$(CURDIR)/build/from-wheel build/torch-$(NEWEST_TORCH)/bin/python -m pytest $(ARGS)
