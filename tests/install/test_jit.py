"""One real JIT build, under every hardship at once, and what can be said of it afterwards."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from complexnorm._build import settings, toolchain

from . import scaffold

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cold_start(tmp_path_factory):
    """The package and the home are read-only, and the sources, torch and the cache have spaces."""
    top = tmp_path_factory.mktemp("jit")
    checkout = scaffold.copy_checkout(top / "a checkout")
    home, temporary, packages = top / "a home", top / "temporary files", top / "site packages"
    home.mkdir()
    temporary.mkdir()
    packages.symlink_to(scaffold.SITE_PACKAGES)
    compiler = scaffold.WatchedCompiler(top / "compiler")
    unprivileged = scaffold.make_read_only(checkout, home)
    variables = {
        "PYTHONPATH": f"{checkout / 'python'}:{packages}",
        "HOME": home,
        "XDG_CACHE_HOME": None,
        "TMPDIR": temporary,
        "COMPLEXNORM_CUDA": 0,
    }

    def python(*arguments, **more):
        command = [*unprivileged, sys.executable, *arguments]
        return scaffold.run(*command, cwd=top, **{**variables, **more})

    result = python(
        Path(__file__).with_name("cold_start.py"),
        CXX=compiler.path,
        COMPLEXNORM_BUILD_MEMORY="1GB",
        MAX_JOBS=None,
    )
    return SimpleNamespace(
        result=result, compiler=compiler, python=python, home=home, temporary=temporary
    )


def test_eight_processes_all_get_the_kernels_of_one_build(cold_start):
    uses = ["from_threads", "while_compiling", *["whiten"] * 6]
    assert sorted(cold_start.result.stdout.splitlines()) == [f"{use} jit" for use in uses]
    sources = [*settings.read_recipe(settings.CSRC, "cpu").sources, "autograd/fast_path.cpp"]
    assert cold_start.compiler.compiled() == sorted(name.replace("/", "-") for name in sources)


def test_the_build_says_so_once_and_falls_back_to_a_temporary_folder(cold_start):
    news = f"building the CPU kernels in {cold_start.temporary}"
    assert cold_start.result.stderr.count(news) == 1
    assert cold_start.result.stderr.count("building the fast path") == 1
    assert list(cold_start.home.iterdir()) == []


def test_one_compiler_runs_at_a_time_within_the_stated_memory(cold_start):
    assert cold_start.compiler.most_at_once() == 1
    starts, ends = map(cold_start.compiler.events, ("start", "end"))
    peaks = {start["source"]: end["peak"] for start, end in zip(starts, ends, strict=True)}
    assert peaks.pop("autograd-fast_path.cpp") < 1.25e9
    assert 50e6 < max(peaks.values()) < toolchain.MEMORY_PER_JOB


def test_a_finished_build_needs_neither_compiler_nor_ninja(cold_start):
    no_tools = "import os, sys; os.environ['PATH'] = ''; sys.modules['ninja'] = None"
    result = cold_start.python("-c", no_tools + scaffold.TRAIN_A_STEP, CXX=None)
    assert result.stdout.startswith("jit True")
    assert "complexnorm:" not in result.stderr


def test_the_build_command_names_the_finished_binary(cold_start):
    result = cold_start.python("-m", "complexnorm", "build")
    assert result.stdout.startswith(f"cpu: {cold_start.temporary}")
    assert "complexnorm:" not in result.stderr
