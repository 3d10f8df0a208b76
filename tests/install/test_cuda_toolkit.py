"""Choosing a CUDA toolkit, its architectures and its wheels, with scripts in place of nvcc."""

import sys

import pytest
import torch

from complexnorm._build import cuda_toolkit, requirements
from complexnorm._build.toolchain import NoToolkitError, Torch

from .scaffold import fake_toolkit, script

CUDA_TORCH = Torch("2.13.0+cu990", "99.0", "", architectures=(50, 75, 86, 120, 120))
WHEELS = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]"


@pytest.fixture(autouse=True)
def _no_nvcc_on_path(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))


def test_the_toolkit_is_found_behind_a_wrapper_script(tmp_path):
    home = fake_toolkit(tmp_path / "the toolkit")
    script(tmp_path / "bin/nvcc", f'exec "{home}/bin/nvcc" "$@"')
    assert cuda_toolkit.find(CUDA_TORCH) == (home, home / "include", home / "lib/libcudart.so.99")


@pytest.mark.parametrize("variable", ["PATH", "CUDA_HOME"])
def test_conda_keeps_nvcc_apart_from_the_headers(variable, tmp_path, monkeypatch):
    home = fake_toolkit(tmp_path / "conda", target="targets/x86_64-linux")
    monkeypatch.setenv(variable, str(home / "bin" if variable == "PATH" else home))
    assert cuda_toolkit.find(CUDA_TORCH)[:2] == (home, home / "targets/x86_64-linux/include")


def test_cuda_home_is_not_overruled_by_another_of_the_systems_toolkits(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(fake_toolkit(tmp_path / "new") / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(fake_toolkit(tmp_path / "old", release="98.4")))
    with pytest.raises(NoToolkitError, match=r"CUDA 99 toolkit.*old is CUDA 98\.4.*pip install"):
        cuda_toolkit.find(CUDA_TORCH)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(NoToolkitError, match="lacks nvcc"):
        cuda_toolkit.find(CUDA_TORCH)


def test_a_toolkit_that_cannot_compile_gives_way_to_the_wheels(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(fake_toolkit(tmp_path / "broken", compiles=False)))
    with pytest.raises(NoToolkitError, match=r"broken cannot compile a kernel: cicc: not found"):
        cuda_toolkit.find(CUDA_TORCH)
    wheels = fake_toolkit(tmp_path / "site-packages/nvidia/cu99")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    assert cuda_toolkit.find(CUDA_TORCH).home == wheels


def test_a_toolkit_is_no_use_to_a_torch_without_cuda(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(fake_toolkit(tmp_path / "cuda")))
    with pytest.raises(NoToolkitError, match="Install a CUDA build of torch"):
        cuda_toolkit.find(CUDA_TORCH._replace(cuda=None))


def test_architectures_are_the_users_or_those_of_torch_that_nvcc_knows(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(fake_toolkit(tmp_path / "cuda")))
    toolkit = cuda_toolkit.find(CUDA_TORCH)
    assert toolkit.environment(CUDA_TORCH)["TORCH_CUDA_ARCH_LIST"] == "5.0;7.5;8.6+PTX"
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6 Hopper")
    assert toolkit.environment(CUDA_TORCH)["TORCH_CUDA_ARCH_LIST"] == "8.6 Hopper"


def test_the_architectures_of_torch_are_read_without_a_gpu():
    assert (80 in Torch.imported().architectures) == (torch.version.cuda is not None)


@pytest.mark.parametrize(
    ("cuda", "variables", "platform", "expected"),
    [
        ("99.0", {}, "linux", [f"{WHEELS}==99.0.*"]),
        ("99.0", {"CUDA_HOME": "broken"}, "linux", [f"{WHEELS}==99.0.*"]),
        ("99.0", {"CUDA_HOME": "working"}, "linux", []),
        ("99.0", {"COMPLEXNORM_CUDA": "0"}, "linux", []),
        ("99.0", {"COMPLEXNORM_BACKEND": "reference"}, "linux", []),
        ("99.0", {}, "darwin", []),
        ("12.8", {}, "linux", []),
        (None, {}, "linux", []),
    ],
)
def test_wheels_are_asked_for_only_where_they_help(cuda, variables, platform, expected, tmp_path):
    fake_toolkit(tmp_path / "working")
    fake_toolkit(tmp_path / "broken", compiles=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        patch.setattr(Torch, "imported", lambda: CUDA_TORCH._replace(cuda=cuda))
        patch.setattr(sys, "platform", platform)
        for name, value in variables.items():
            patch.setenv(name, value)
        assert list(requirements.missing()) == expected


def test_without_torch_the_wheels_are_left_for_the_new_torch_to_pin(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(requirements, "find_torch", lambda: False)
    assert list(requirements.missing()) == ["torch>=2.11", f"{WHEELS}==13.*"]
