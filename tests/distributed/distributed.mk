test-slow: $(VENV)/.lightning

$(VENV)/.lightning: $(VENV)/.torch-$(TORCH)
	$(RUN) -m pip install --quiet torch==$(TORCH) pytorch-lightning
	touch $@
