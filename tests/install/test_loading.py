"""What a user is told when a binary is missing or broken, or a variable is wrong."""

import contextlib
import os
import sys
import threading
import warnings
from importlib.machinery import EXTENSION_SUFFIXES
from types import SimpleNamespace

import pytest
import torch

from complexnorm._backends import loader
from complexnorm._build import jit, settings
from complexnorm._build.toolchain import BuildError
from tests.support.processes import run_python

from . import scaffold


@pytest.fixture
def cuda_torch(monkeypatch, tmp_path):
    """A CUDA build of torch, with only the CPU binary installed. Returns the CUDA one's place."""
    cpu, cuda = loader.binary("cpu"), tmp_path / "_cuda.so"
    monkeypatch.setattr(loader, "TORCH", loader.TORCH._replace(cuda="99.0"))
    monkeypatch.setattr(loader, "_binaries", {"cpu": cpu})
    monkeypatch.delitem(sys.modules, "complexnorm._cuda", raising=False)
    monkeypatch.setattr(
        loader,
        "_installed",
        lambda device_type: cpu.__file__ if device_type == "cpu" else cuda.exists() and cuda,
    )
    return cuda


@pytest.mark.integration
@pytest.mark.parametrize(
    ("forced_jit", "cure"),
    [("0", "complexnorm build.*pip install .cuda-toolkit"), ("1", "CUDA 99 toolkit")],
)
def test_a_missing_cuda_binary_warns_once_and_says_how_to_get_it(
    cuda_torch, monkeypatch, forced_jit, cure
):
    monkeypatch.setenv("COMPLEXNORM_JIT", forced_jit)
    with pytest.warns(UserWarning, match=f"no CUDA kernels.*{cure}") as caught:
        assert [loader.has_kernels(torch.device("cuda")) for _ in range(3)] == [False] * 3
    assert len(caught) == 1


def test_a_missing_cuda_binary_is_an_error_if_it_is_required(cuda_torch, monkeypatch):
    monkeypatch.setenv("COMPLEXNORM_CUDA", "1")
    with pytest.raises(BuildError, match=r"COMPLEXNORM_CUDA=1.*python -m complexnorm build"):
        loader.binary("cuda")


@pytest.fixture
def one_new_card_and_two_old(monkeypatch):
    current = []
    binary = SimpleNamespace(architectures=["sm_80"], covers_current_device=lambda: not current[-1])
    monkeypatch.setitem(loader._binaries, "cuda", binary)
    monkeypatch.setattr(loader, "_covered_cards", {})
    for name, answer in {
        "is_available": lambda: True,
        "device": lambda card: contextlib.nullcontext(current.append(card.index)),
        "get_device_capability": lambda card: (6, 1),
        "get_device_name": lambda card: "GTX 1080",
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    return [torch.device("cuda", index) for index in range(3)]


def test_cards_that_the_binary_does_not_cover_warn_once(one_new_card_and_two_old):
    with pytest.warns(UserWarning, match=r"sm_80.*GTX 1080.*ARCH_LIST=6\.1") as caught:
        answers = list(map(loader.has_kernels, 2 * one_new_card_and_two_old))
    assert answers == 2 * [True, False, False]
    assert len(caught) == 1


def test_such_a_card_is_an_error_if_cuda_is_required(one_new_card_and_two_old, monkeypatch):
    monkeypatch.setenv("COMPLEXNORM_CUDA", "1")
    with pytest.raises(BuildError, match=r"GTX 1080.*COMPLEXNORM_CUDA=1"):
        loader.has_kernels(one_new_card_and_two_old[1])


def test_devices_that_cannot_or_must_not_have_kernels_get_no_warning(cuda_torch, monkeypatch):
    monkeypatch.setenv("COMPLEXNORM_CUDA", "0")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not any(loader.has_kernels(torch.device(name)) for name in ("cuda", "mps", "meta"))


def test_a_broken_cuda_binary_spares_the_cpu_and_fails_each_use_alike(cuda_torch):
    cuda_torch.write_text("not a library")
    loader.load_installed()
    assert loader.has_kernels(torch.device("cpu"))
    for _ in range(2):
        with pytest.raises(ImportError, match="python -m complexnorm build") as caught:
            loader.binary("cuda")
        assert str(caught.value.__cause__) in str(caught.value)


@pytest.mark.integration
def test_a_broken_cpu_binary_gives_the_loaders_error_and_the_cure(stand_in):
    binary = stand_in / f"python/complexnorm/_cpu{EXTENSION_SUFFIXES[0]}"
    binary.write_text("not a library")
    result = scaffold.run(
        sys.executable, "-c", "import complexnorm", cwd=stand_in / "python", check=False
    )
    assert f"complexnorm cannot load {binary}" in result.stderr
    assert "file too short" in result.stderr
    assert "or reinstall complexnorm" in result.stderr


def test_forced_jit_passes_over_the_installed_binary(monkeypatch):
    monkeypatch.setattr(loader, "_installed", lambda device_type: "installed")
    monkeypatch.setattr(jit.Target, "finished", lambda self: "cached")
    assert list(loader._candidates("cpu")) == ["installed", "cached"]
    monkeypatch.setenv("COMPLEXNORM_JIT", "1")
    assert list(loader._candidates("cpu")) == ["cached"]


@pytest.mark.integration
def test_a_checkout_without_a_compiler_names_the_cure_and_the_cure_works(stand_in):
    def self_check(**variables):
        command = [sys.executable, "-m", "complexnorm"]
        return scaffold.run(*command, cwd=stand_in / "python", CXX="no-compiler", **variables)

    refused = self_check(check=False)
    assert refused.returncode == 1
    assert "COMPLEXNORM_BACKEND=reference" in refused.stderr
    assert "Traceback" not in refused.stderr
    assert "self-check on cpu: ok" in self_check(COMPLEXNORM_BACKEND="reference").stdout


@pytest.mark.parametrize("name", ["JIT", "CUDA", "BACKEND", "BUILD_MEMORY"])
def test_a_bad_variable_is_named_at_import(name, monkeypatch):
    monkeypatch.setenv(f"COMPLEXNORM_{name}", "yes")
    with pytest.raises(ValueError, match=f"COMPLEXNORM_{name} must be .* got 'yes'"):
        loader.load_installed()


@pytest.mark.integration
def test_an_old_torch_is_named_at_import():
    result = run_python("import torch; torch.__version__ = '2.10.0'; import complexnorm", False)
    assert "needs torch 2.11 or newer, but this is torch 2.10.0" in result.stderr


def test_a_child_forked_during_a_build_does_not_wait_for_its_parents_thread():
    building, forked = threading.Event(), threading.Event()

    def build():
        with loader._lock:
            building.set()
            forked.wait()

    thread = threading.Thread(target=build)
    thread.start()
    building.wait()
    child = os.fork()
    if child == 0:
        os._exit(0 if loader._lock.acquire(blocking=False) else 1)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_every_source_file_is_one_that_builds_see():
    present = {
        path.relative_to(settings.CSRC).as_posix() for path in settings.CSRC.rglob("[!.]*.*")
    }
    assert present - {"README.md", "cuda/README.md"} == set(settings.source_files(settings.CSRC))
