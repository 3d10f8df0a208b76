# asteroid's requirements include torchaudio and Lightning. Its models import none of them, and
# what they do import comes with the test extra.
test-slow: $(VENV)/.asteroid $(VENV)/.runtimes

$(VENV)/.asteroid: $(VENV)/.extra-test
	$(RUN) -m pip install --quiet --no-deps asteroid==0.7.0 asteroid-filterbanks==0.4.0
	touch $@

# Without its requirements, OpenVINO has no package to send telemetry with.
$(VENV)/.runtimes: $(VENV)/.extra-test
	$(RUN) -m pip install --quiet coremltools
	$(RUN) -m pip install --quiet --no-deps openvino
	touch $@

.PHONY: bench-conversion
bench-conversion: build $(VENV)/.asteroid
	KINETO_LOG_LEVEL=6 $(RUN) -m benchmarks.conversion
