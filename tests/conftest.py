import hypothesis
import pytest
import torch

import complexnorm as cn
from complexnorm._backends import loader
from complexnorm._dispatch import inplace
from tests.support import selection

collect_ignore = ["cuda", "install/test_windows.py"]  # they need builds of their own

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    selection.add_options(parser)


@pytest.hookimpl(trylast=True)  # after -k and -m, which may also leave a file without tests
def pytest_collection_modifyitems(config, items):
    selection.select(config, items)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def on_cuda_kernels(device, pytestconfig):
    """Whether the CUDA kernels serve `device`, on a GPU or on the emulator."""
    return device.type == "cuda" or pytestconfig.getoption("--emulated")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def isa(request, device, set_threads):
    """Runs a test on each instruction set of the processor, and on two threads."""
    set_threads(2)  # `make test` gives each worker one, which would leave the sharing untested
    if device.type != "cpu":
        if request.param != "baseline":
            pytest.skip("a GPU has one instruction set")
        yield
        return
    binary = loader.binary("cpu")
    before = binary.isa()
    binary.limit_isa(request.param)
    try:
        if binary.isa() != request.param:
            pytest.skip(f"this processor has no {request.param}")
        yield
    finally:
        binary.limit_isa(before)


@pytest.fixture
def reference(monkeypatch):
    """Routes every call as on a device without kernels."""
    monkeypatch.setattr(loader, "_binaries", {"cpu": None, "cuda": None})
    monkeypatch.setattr(loader, "fast_path", lambda *call: None)
    monkeypatch.setattr(loader, "fast_mod_relu", lambda *call: None)


@pytest.fixture(params=["kernels", "reference"])
def backend(request):
    if request.param == "reference":
        request.getfixturevalue("reference")
    return request.param


@pytest.fixture(autouse=True)
def _clean_slate(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(inplace, "_warned_of_copy", False)
    yield
    cn.scratch.set_limit(None)
    assert cn.scratch.stats()["in_use"] == 0
