"""Each way to the CUDA binary, with real installers, toolkits and sources. None needs a GPU."""

import ast
import os
import shutil
from pathlib import Path

import pytest

from . import scaffold
from .scaffold import NEWEST_TORCH, OLDEST_TORCH, packages_with_torch, run, virtual_environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

REPORT = """
import torch, complexnorm as cn
info = cn.build_info()
print([info["cpu_isa"] is not None, info["cuda"], torch.cuda.is_initialized()])
"""


@pytest.fixture
def checkout(tmp_path):
    return scaffold.copy_checkout(tmp_path / "checkout")


@pytest.fixture
def no_toolkit(tmp_path):
    """Variables that hide the system's toolkit."""
    path = [folder for folder in os.get_exec_path() if not Path(folder, "nvcc").exists()]
    return {"PATH": os.pathsep.join(path), "CUDA_HOME": tmp_path / "nothing"}


def built_architectures(python, **variables):
    has_cpu_kernels, architectures, touched_cuda = ast.literal_eval(
        run(python, "-c", REPORT, cwd=python.parent, **variables).stdout
    )
    assert has_cpu_kernels
    assert not touched_cuda
    return architectures


def test_pip_fetches_a_compiler_and_covers_the_cards_of_torch(checkout, no_toolkit, tmp_path):
    python = virtual_environment(tmp_path / "environment", packages_with_torch(NEWEST_TORCH))
    log = run(python, "-m", "pip", "install", "--verbose", checkout, cwd=tmp_path, **no_toolkit)
    assert "nvidia_cuda_nvcc-13.2" in (log.stdout + log.stderr).replace("-cuda-", "_cuda_")
    flags = "import torch; print(torch._C._cuda_getArchFlags())"
    of_torch = run(python, "-c", flags, cwd=tmp_path).stdout.split()
    assert built_architectures(python) == [name for name in of_torch if name.startswith("sm_")]


def test_an_offline_install_gets_the_cuda_binary_later_from_the_extra(
    checkout, no_toolkit, tmp_path
):
    python = virtual_environment(tmp_path / "environment", packages_with_torch(OLDEST_TORCH))
    variables = {
        **no_toolkit,
        "TORCH_CUDA_ARCH_LIST": "8.0",
        "TORCH_EXTENSIONS_DIR": tmp_path / "re search",  # torch takes "arch" for a flag
    }

    def command(*arguments):
        return run(python, *arguments, cwd=tmp_path, **variables)

    command("-m", "pip", "install", "--no-index", "--no-build-isolation", checkout)
    assert built_architectures(python, **variables) is None
    advice = command("-c", scaffold.FIRST_CUDA_CALL).stderr
    assert "python -m complexnorm build" in advice
    assert "pip install 'cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.*'" in advice

    # The runtime's wheel shares its folder with the compiler's, so it cannot be a borrowed one.
    command("-m", "pip", "install", "complexnorm[cuda]")
    runtime = "import importlib.metadata as m; print(m.version('nvidia-cuda-runtime'))"
    version = command("-c", runtime).stdout.strip()
    command("-m", "pip", "install", "--ignore-installed", f"nvidia-cuda-runtime=={version}")
    command("-m", "complexnorm", "build")
    assert built_architectures(python, **variables) == ["sm_80"]


def test_uv_builds_against_the_torch_of_the_activated_environment(checkout, no_toolkit, tmp_path):
    borrowed = packages_with_torch(OLDEST_TORCH)
    python = virtual_environment(tmp_path / "environment", borrowed)
    run(python, "-m", "pip", "install", "uv", cwd=tmp_path)
    variables = {
        **no_toolkit,
        "PATH": f"{python.parent}{os.pathsep}{no_toolkit['PATH']}",
        "VIRTUAL_ENV": python.parents[1],
        "TORCH_CUDA_ARCH_LIST": "8.0",
    }
    # uv does not count borrowed packages as installed, so it must not resolve the dependencies.
    log = run("uv", "pip", "install", "--verbose", "--no-deps", checkout, cwd=tmp_path, **variables)
    assert f"-isystem{borrowed}/torch/include" in log.stderr
    assert "Selecting: pybind11==" in log.stderr
    assert "Selecting: torch==" not in log.stderr
    assert built_architectures(python) == ["sm_80"]


@pytest.fixture(scope="module")
def conda_prefix():
    prefix = scaffold.ROOT / "build/conda-cuda-12"
    if not (prefix / "bin/nvcc").exists():
        packages = ["cuda-nvcc=12.8", "cuda-cudart-dev=12.8"]
        run("micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", *packages, cwd="/")
    return prefix


@pytest.fixture
def python_with_cuda_12_torch(tmp_path):
    """PyPI has no CUDA 12 build of a recent torch, so this is a CUDA 13 one that says otherwise.

    The binary calls only torch's stable ABI, which is the same in both.
    """
    borrowed = packages_with_torch(OLDEST_TORCH)
    python = virtual_environment(tmp_path / "environment", borrowed)
    packages = scaffold.site_packages(python.parents[1])
    shutil.copytree(borrowed / "torch", packages / "torch", copy_function=os.symlink)
    (packages / "nvidia").symlink_to(borrowed / "nvidia")  # torch looks for its libraries there
    version = (packages / "torch/version.py").read_text()
    (packages / "torch/version.py").unlink()
    (packages / "torch/version.py").write_text(f"{version}\ncuda = '12.8'\n")
    return python


@pytest.mark.parametrize("named_by", ["PATH", "CUDA_HOME"])
def test_condas_cuda_12_toolkit_works(
    named_by, conda_prefix, python_with_cuda_12_torch, checkout, tmp_path
):
    python = python_with_cuda_12_torch
    variables = {"TORCH_CUDA_ARCH_LIST": "5.0"}  # the oldest that a CUDA 12 torch has
    if named_by == "PATH":
        activated = ["micromamba", "run", "-p", conda_prefix]
    else:
        activated, variables["CUDA_HOME"] = [], conda_prefix
    run(*activated, python, "-m", "pip", "install", checkout, cwd=tmp_path, **variables)
    # A true CUDA 12 torch would have loaded the first, and conda's own Python the second.
    libraries = f"{conda_prefix}/lib/libcudart.so.12 {conda_prefix}/lib/libstdc++.so.6"
    assert built_architectures(python, LD_PRELOAD=libraries) == ["sm_50"]


@pytest.mark.parametrize("demanded", [False, True])
def test_a_cuda_build_that_fails_spares_the_cpu_binary_unless_demanded(demanded, stand_in):
    (stand_in / "csrc/cuda/broken.cu").write_text("not C++")
    python = packages_with_torch(OLDEST_TORCH).parents[2] / "bin/python"
    variables = {"TORCH_CUDA_ARCH_LIST": "8.0", "COMPLEXNORM_CUDA": "1" if demanded else None}
    result = run(python, "setup.py", "build_ext", "-i", cwd=stand_in, check=False, **variables)
    assert (result.returncode != 0) == demanded, result.stderr
    if not demanded:
        assert "leaving out the CUDA kernels" in result.stderr
        (binary,) = stand_in.glob("python/complexnorm/*.so")
        assert scaffold.answer(binary) == 42
