# Every target sets up .venv and builds what it needs. It takes only Python and a C++ compiler.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv

SHELL := bash
.SHELLFLAGS := -o pipefail -c

RUN := $(VENV)/bin/python
export PATH := $(abspath $(VENV))/bin:$(PATH)
export PYTHONPATH := $(CURDIR)/python

.PHONY: build demo demo-mri test test-integration test-slow test-coverage
.PHONY: bench bench-blocks bench-sweep bench-options lint format clean

# torch has ninja print every command whole. This leaves a file's name of each, unless V=1. ninja
# repeats a command that fails, and that line passes.
PROGRESS := $(if $(V),cat,sed -u -E 's,^(\[[0-9]+/[0-9]+\]) .* -c .*/(csrc/[^ ]+\.(cpp|cu)).*,\1 \2,')

# A thread for each worker. A test that asks for more shares the cores, so those must not spin.
WORKERS ?= 2
IN_PARALLEL = OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive \
	$(1) -m pytest -n $(WORKERS) --dist worksteal --durations 10

build: $(VENV)/.torch-$(TORCH)
	@$(RUN) setup.py --quiet build_ext --inplace | $(PROGRESS)

demo: build $(VENV)/.extra-examples
	$(RUN) examples/denoise.py $(ARGS)

demo-mri: build $(VENV)/.extra-examples
	$(RUN) examples/mri.py $(ARGS)

test test-integration test-slow: build $(VENV)/.extra-examples $(VENV)/.extra-test

# FAST_PATH=0 tests what a user gets who has a wheel from another torch, and no compiler.
ifeq ($(FAST_PATH),0)
export _COMPLEXNORM_WITHOUT_FAST_PATH := 1
override ARGS += --ignore tests/dispatch/test_fast_path.py \
	--deselect tests/drop_ins/test_routes.py::test_a_drop_in_reads_and_writes_its_state_where_it_lies
endif

test:
	$(call IN_PARALLEL,$(RUN)) -m "not integration and not slow" $(ARGS)

# By file, so that only one worker builds the wheel.
test-integration:
	$(call IN_PARALLEL,$(RUN)) --dist loadfile -m "integration and not slow" $(ARGS)

# Here and in tests/*/*.mk, PART chooses another part than the default one.
SLOW_tools := tests/benchmarks tests/examples tests/support
SLOW_layers := $(addprefix --ignore ,$(SLOW_tools) tests/install)

test-slow:
	$(call IN_PARALLEL,$(RUN)) -m slow \
		$(or $(SLOW_$(or $(PART),layers)),$(error PART must be layers or tools)) $(ARGS)

# The tests of `test` and `test-integration`, in a copy of the checkout with counting binaries.
# Only its objects are kept between runs, so that a deleted file leaves the copy too.
COVERED := build/coverage
IN_COVERED = cd $(COVERED) && PYTHONPATH=$$PWD/python

test-coverage: $(VENV)/.extra-examples $(VENV)/.extra-test $(VENV)/.extra-coverage
	mkdir -p $(COVERED)/build && find $(COVERED)/build -name '*.gcda' -delete
	find $(COVERED) -mindepth 1 -maxdepth 1 ! -name build -exec rm -rf {} +
	git ls-files --cached --others --exclude-standard | tar -cT - | tar -xC $(COVERED)
	$(IN_COVERED) CFLAGS=--coverage CXXFLAGS=--coverage LDFLAGS=--coverage COMPLEXNORM_CUDA=0 \
		python setup.py --quiet build_ext --inplace | $(PROGRESS)
	$(IN_COVERED) $(call IN_PARALLEL,python) --dist loadfile --cov $(ARGS)
	$(IN_COVERED) gcovr --filter csrc/cpu --filter csrc/binding --merge-lines --fail-under-line 90 \
		--gcov-ignore-parse-errors all

bench: build $(VENV)/.extra-examples $(VENV)/.extra-test
	$(RUN) -m benchmarks $(ARGS)

# With AGAINST=<commit>, it also builds that commit and compares the two.
bench-sweep: build $(if $(AGAINST),build/commit-$(AGAINST))
	$(RUN) -m benchmarks.sweep $(if $(AGAINST),--against build/commit-$(AGAINST)) $(ARGS)

bench-blocks: build $(VENV)/.extra-test
	$(RUN) -m benchmarks.blocks $(ARGS)

bench-options: build
	$(RUN) -m benchmarks.options $(ARGS)

build/commit-%:
	mkdir -p $@.partial
	git archive $* | tar --extract --directory $@.partial
	cd $@.partial && COMPLEXNORM_CUDA=0 $(abspath $(RUN)) setup.py --quiet build_ext --inplace | $(PROGRESS)
	mv $@.partial $@

CXX_FILES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

lint: $(VENV)/.extra-examples $(VENV)/.extra-lint
	ruff check .
	ruff format --check .
	@echo clang-format --dry-run --Werror csrc tests
	@clang-format --dry-run --Werror $(CXX_FILES)
	$(RUN) -m mypy python examples setup.py build_backend.py
	$(RUN) -m mypy benchmarks  # apart, as it knows the examples by other module names

format: $(VENV)/.extra-lint
	ruff check --fix-only .
	ruff format .
	@clang-format -i $(CXX_FILES)

clean:
	rm -rf build python/complexnorm/*.so

$(VENV)/.torch-$(TORCH):
	$(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/.torch-*
	$(RUN) -m pip install --quiet torch==$(TORCH) 'setuptools>=77' pybind11 ninja numpy \
		'tomli; python_version < "3.11"'
	touch $@

# An extra of pyproject.toml. Naming torch again keeps any package from bringing another.
READ_EXTRA := import sys; toml = __import__("tomllib" if sys.version_info >= (3, 11) else "tomli"); \
	print(*toml.load(sys.stdin.buffer)["project"]["optional-dependencies"][sys.argv[1]], sep="\n")

$(VENV)/.extra-%: pyproject.toml $(VENV)/.torch-$(TORCH)
	$(RUN) -c '$(READ_EXTRA)' $* < pyproject.toml > $@.txt
	$(RUN) -m pip install --quiet torch==$(TORCH) --requirement $@.txt
	touch $@

-include tests/*/*.mk
