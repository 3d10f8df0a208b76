# asteroid's requirements include torchaudio and Lightning. Its models import none of them, and
# what they do import comes with the test extra.
test-slow: $(VENV)/.asteroid

$(VENV)/.asteroid: $(VENV)/.extra-test
	$(RUN) -m pip install --quiet --no-deps asteroid==0.7.0 asteroid-filterbanks==0.4.0
	touch $@

.PHONY: bench-conversion
bench-conversion: build $(VENV)/.asteroid
	KINETO_LOG_LEVEL=6 $(RUN) -m benchmarks.conversion
