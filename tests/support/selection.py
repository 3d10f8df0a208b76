"""Options that choose tests by their parameters, fixtures and markers.

`-k` cannot do this reliably, since a parameter's place in a test's id depends on the other ones.
"""

import pytest


def add_options(parser):
    parser.addoption(
        "--on-device",
        choices=["cpu", "cuda"],
        help="run only the tests with this `device`, and fail if a listed file has none",
    )
    parser.addoption(
        "--emulated",
        action="store_true",
        help="leave out what does not apply when the CUDA emulator replaces the CPU kernels",
    )


def select(config, items):
    device, emulated = config.getoption("on_device"), config.getoption("emulated")
    if device:
        _keep(config, items, lambda item: _parameter(item, "device") == device)
    if emulated:
        _keep(config, items, _suits_the_emulator)
    if device or emulated:  # the CUDA kernels have one instruction set
        _keep(config, items, lambda item: _parameter(item, "isa") in (None, "baseline"))
    if device:
        _require_tests_from_every_argument(config, items, device)


def _parameter(item, name):
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


def _suits_the_emulator(item):
    plain_pytorch = "reference" in item.fixturenames or _parameter(item, "backend") == "reference"
    return not (plain_pytorch or item.get_closest_marker("cpu_kernels"))


def _keep(config, items, wanted):
    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def _require_tests_from_every_argument(config, items, device):
    files = {item.path.resolve() for item in items}
    for argument in config.args:
        path = (config.invocation_params.dir / argument.partition("::")[0]).resolve()
        if not any(file.is_relative_to(path) for file in files):
            raise pytest.UsageError(f"{argument} has no test to run on {device}")
