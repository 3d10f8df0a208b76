# Every target sets up .venv and builds what it needs. It takes only Python and a C++ compiler.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv

RUN := $(VENV)/bin/python
export PATH := $(abspath $(VENV))/bin:$(PATH)
export PYTHONPATH := $(CURDIR)/python

.PHONY: build demo demo-mri test test-full bench lint format clean

build: $(VENV)/.torch-$(TORCH)
	$(RUN) setup.py --quiet build_ext --inplace

demo: build $(VENV)/.extra-examples
	$(RUN) examples/denoise.py $(ARGS)

demo-mri: build $(VENV)/.extra-examples
	$(RUN) examples/mri.py $(ARGS)

test: build $(VENV)/.extra-examples $(VENV)/.extra-test
	$(RUN) -m pytest $(ARGS)

test-full: test
	$(RUN) -m pytest -m slow $(ARGS)

bench: build $(VENV)/.extra-examples $(VENV)/.extra-test
	$(RUN) -m benchmarks $(ARGS)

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
