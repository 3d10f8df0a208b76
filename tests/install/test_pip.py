"""Installing with plain pip. It fetches the build's requirements, so these tests need an index."""

import re
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import complexnorm as cn
from complexnorm._build import settings

from . import scaffold
from .scaffold import TRAIN_A_STEP, run, virtual_environment

pytestmark = pytest.mark.integration

OUR_TORCH = torch.__version__.split("+")[0]
OTHER_TORCH = scaffold.NEWEST_TORCH if OUR_TORCH == scaffold.OLDEST_TORCH else scaffold.OLDEST_TORCH
NO_FAST_PATH = (
    "import sys; assert not [name for name in sys.modules if 'complexnorm._fast_path' in name]"
)


def pip(python, *arguments, **variables):
    variables = {"COMPLEXNORM_CUDA": 0, **variables}
    return run(python, "-m", "pip", *arguments, cwd=python.parent, **variables)


def train_a_step(python):
    """Returns the binaries' source and whether there are kernels, and what went to stderr."""
    environment = python.parents[1]
    result = run(python, "-c", TRAIN_A_STEP, cwd=environment, TORCH_EXTENSIONS_DIR=environment)
    source, kernels, location = result.stdout.strip().split(" ", 2)
    assert Path(location).is_relative_to(environment)
    return f"{source} {kernels}", result.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The real wheel, built from the sdist in an environment that has torch."""
    top = tmp_path_factory.mktemp("wheel")
    checkout = scaffold.copy_checkout(top / "checkout")
    python = virtual_environment(top / "an environment")
    run(python, "-c", "from setuptools import build_meta as b; b.build_sdist('..')", cwd=checkout)
    [sdist] = top.glob("*.tar.gz")
    log = pip(python, "wheel", "--verbose", "--no-deps", "--no-cache-dir", "-w", top, sdist)
    [path] = top.glob("*.whl")
    return SimpleNamespace(path=path, log=log.stdout + log.stderr)


@pytest.fixture
def python(tmp_path):
    return virtual_environment(tmp_path / "an environment")


def test_a_wheel_installs_without_a_compiler_and_trains_a_step(wheel, python):
    pip(python, "install", wheel.path, CXX="no-compiler")
    assert train_a_step(python) == ("installed True", "")


def test_the_build_uses_the_users_torch_and_fetches_no_other(wheel):
    assert f"-isystem{Path(torch.__file__).parent}/include" in wheel.log
    fetched = " ".join(re.findall("Successfully installed (.*)", wheel.log))
    assert "pybind11-" in fetched
    assert "torch-" not in fetched


def test_the_build_is_free_of_warnings(wheel):
    assert "-Wall -Wextra" in wheel.log
    assert "[-W" not in wheel.log


def test_the_wheel_holds_the_whole_package_and_its_sources(wheel):
    assert wheel.path.name.startswith(f"complexnorm-{cn.build_info()['version']}-")
    package = scaffold.ROOT / "python/complexnorm"
    expected = {
        "py.typed",
        *(path.relative_to(package).as_posix() for path in package.rglob("*.py")),
        *(f"{settings.SHIPPED_SOURCES}/{name}" for name in settings.source_files(settings.CSRC)),
    }
    with zipfile.ZipFile(wheel.path) as archive:
        assert {f"complexnorm/{name}" for name in expected} <= set(archive.namelist())


def test_the_binary_needs_only_the_stable_abi(wheel, tmp_path):
    with zipfile.ZipFile(wheel.path) as archive:
        [name] = [name for name in archive.namelist() if name.startswith("complexnorm/_cpu")]
        binary = archive.extract(name, tmp_path)
    symbols = run("nm", "--dynamic", "--undefined-only", "--demangle", binary, cwd=tmp_path).stdout
    assert "aoti_torch_" in symbols
    assert not any(f" {namespace}::" in symbols for namespace in ("at", "c10", "torch"))


def test_the_reference_backend_installs_and_runs_without_a_compiler(stand_in, python):
    refused = pip(python, "install", stand_in, CXX="no-compiler", check=False)
    assert refused.returncode != 0
    assert "COMPLEXNORM_BACKEND=reference" in refused.stdout + refused.stderr
    pip(python, "install", stand_in, CXX="no-compiler", COMPLEXNORM_BACKEND="reference")
    outcome, warnings = train_a_step(python)
    assert outcome == "installed False"
    assert warnings.count("python -m complexnorm build") == 1


def test_a_build_in_place_compiles_only_what_changed(stand_in, compiler):
    def build():
        compiler.forget()
        command = [sys.executable, "setup.py", "build_ext", "--inplace"]
        run(*command, cwd=stand_in, COMPLEXNORM_CUDA=0, COMPLEXNORM_BUILD_MEMORY="1GB", MAX_JOBS="")
        return [name for name in compiler.compiled() if name != "fast_path.cpp"]

    assert len(build()) == 3
    assert compiler.most_at_once() == 1
    (stand_in / "csrc/core/tens.h").write_text("constexpr int kTens = 7;\n")
    assert build() == ["part.cpp"]
    assert scaffold.answer(next(stand_in.glob("python/complexnorm/_cpu*.so"))) == 72


def test_a_fast_path_that_fails_to_build_does_not_fail_the_installation(stand_in):
    command = [sys.executable, "setup.py", "build_ext", "--inplace"]
    assert "fast" in run(*command, cwd=stand_in, COMPLEXNORM_CUDA=0).stderr
    assert [path.name[:4] for path in stand_in.glob("python/complexnorm/*.so")] == ["_cpu"]


def test_a_fast_path_for_another_torch_is_never_loaded(wheel, python):
    """Without a compiler the ops serve, with one warning."""
    pip(python, "install", wheel.path)
    other_commit = "import torch; torch.version.git_version = 'f' * 40\n"
    result = run(
        python, "-c", other_commit + TRAIN_A_STEP + NO_FAST_PATH, cwd=python.parent, CXX="none"
    )
    assert result.stdout.startswith("installed True")
    assert result.stderr.count("has no fast path") == 1
    assert "needs a C++ compiler" in result.stderr


def test_requiring_cuda_fails_the_build_where_it_cannot_be_had(stand_in, tmp_path):
    command = [sys.executable, "setup.py", "build_ext"]
    result = run(*command, cwd=stand_in, check=False, COMPLEXNORM_CUDA=1, CUDA_HOME=tmp_path)
    assert result.returncode != 0
    assert "NoToolkitError" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("editable", [False, True])
def test_a_folder_installs(stand_in, python, editable):
    pip(python, "install", *(["--editable"] if editable else []), stand_in)
    find = "import importlib.util as u; print(u.find_spec('complexnorm').origin)"
    package = Path(run(python, "-c", find, cwd=python.parent).stdout).parent
    assert package.is_relative_to(stand_in if editable else python.parents[1])
    assert scaffold.answer(next(package.glob("_cpu*.so"))) == 42


@pytest.mark.slow
def test_a_git_url_builds_with_clang_in_an_environment_without_torch(tmp_path):
    checkout = scaffold.copy_checkout(tmp_path / "checkout")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--message=Test"]):
        run("git", *command, cwd=checkout)
    python = virtual_environment(tmp_path / "empty", borrowed=None)
    pin = tmp_path / "constraints.txt"  # the torch that pip has fetched before
    pin.write_text(f"torch=={OUR_TORCH}\n")
    variables = {"PIP_CONSTRAINT": pin, "PIP_BUILD_CONSTRAINT": pin, "CXX": "clang++"}
    pip(python, "install", "--no-compile", f"git+{checkout.as_uri()}", **variables)
    assert train_a_step(python) == ("installed True", "")
    assert "Clang" in run(python, "-m", "complexnorm", cwd=tmp_path).stdout


@pytest.mark.slow
def test_the_same_wheel_passes_the_self_check_on_another_torch(wheel, tmp_path):
    python = virtual_environment(tmp_path / "other", scaffold.packages_with_torch(OTHER_TORCH))
    pip(python, "install", wheel.path)
    for compiler, unit, news in (("no-compiler", None, 0), (None, "jit", 1), (None, "jit", 0)):
        result = run(python, "-m", "complexnorm", cwd=tmp_path, CXX=compiler)
        assert f"torch: {OTHER_TORCH}" in result.stdout
        assert "cpu_isa: None" not in result.stdout
        assert f"source: installed\nfast path: {unit}\nself-check on cpu: ok" in result.stdout
        assert result.stderr.count("complexnorm: building the fast path") == news
        assert result.stderr.count("has no fast path") == (unit is None)
