# A bare `pip install .` and a short selection of tests, on Windows' Python under Wine.
.PHONY: install-windows

WINDOWS := build/windows
WINDOWS_WHEEL := --quiet --no-deps --only-binary :all: --platform win_amd64 --python-version 3.11
# With --no-deps and by name, since pip would choose dependencies by Linux's markers.
WINDOWS_PACKAGES := torch==$(TORCH) filelock fsspec jinja2 markupsafe mpmath==1.3.0 networkx numpy \
	sympy typing-extensions pip setuptools pytest colorama iniconfig packaging pluggy pygments \
	pytest-timeout hypothesis sortedcontainers
WINDOWS_TESTS := tests/install/test_windows.py \
	tests/kernels/test_accuracy.py::test_reference_is_within_bounds

# All of the C++ runtime must be Microsoft's. Mixed with Wine's, any error of torch corrupts the heap.
WINDOWS_RUNTIME := ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_atomic_wait
# Z: is Wine's name for the root of the file system. The rest lets torch's libraries load.
WINE := env -u PYTHONPATH WINEPREFIX=$(CURDIR)/$(WINDOWS)/wine WINEDEBUG=-all \
	WINEDLLOVERRIDES='$(WINDOWS_RUNTIME)=n,b;winedbg.exe,mscoree,mshtml=d' KMP_AFFINITY=disabled \
	WINEPATH='Z:$(CURDIR)/$(WINDOWS)/python;Z:$(CURDIR)/$(WINDOWS)/python/Library/bin' \
	PIP_NO_INDEX=1 PIP_FIND_LINKS='Z:$(CURDIR)/$(WINDOWS)/wheels' wine
WINDOWS_PYTHON := $(WINE) $(CURDIR)/$(WINDOWS)/python/python.exe

$(WINDOWS)/.ready: $(VENV)/.torch-$(TORCH) tests/install/windows.mk
	$(call require,wine,wine wine64)
	@command -v micromamba > /dev/null || { echo "make test-install PART=windows needs micromamba" >&2; exit 1; }
	rm -rf $(WINDOWS)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(WINDOWS)/python --platform win-64 \
		--channel conda-forge python=3.11 vc14_runtime ucrt
	$(RUN) -m pip install $(WINDOWS_WHEEL) --no-compile \
		--target $(WINDOWS)/python/Lib/site-packages $(WINDOWS_PACKAGES)
	$(RUN) -m pip download $(WINDOWS_WHEEL) --dest $(WINDOWS)/wheels setuptools pybind11 ninja
	$(WINE) winecfg -v win10
	touch $@

# From a copy, so that the build sees nothing that was built for Linux. Python under Wine needs
# pipes for its standard streams.
install-windows: $(WINDOWS)/.ready
	rm -rf $(WINDOWS)/checkout && mkdir $(WINDOWS)/checkout
	git ls-files --cached --others --exclude-standard | tar -cT - | tar -xC $(WINDOWS)/checkout
	cd $(WINDOWS)/checkout && true | $(WINDOWS_PYTHON) -m pip install . 2>&1 | cat
	cd $(WINDOWS)/checkout && true | $(WINDOWS_PYTHON) -m pytest $(ARGS) $(WINDOWS_TESTS) 2>&1 | cat
