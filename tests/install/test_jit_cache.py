"""The cache, the lock and the jobs of JIT builds, on sources that compile in a second."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from complexnorm._build import jit
from complexnorm._build.toolchain import BuildError, Torch

from .scaffold import answer, wait_until

pytestmark = pytest.mark.integration

TORCH = Torch.imported()
UNITS = ["binding-cpu_module.cpp", "core-part.cpp", "cpu-part.cpp"]


@pytest.fixture
def csrc(stand_in):
    return stand_in / "csrc"


def target(csrc, torch=TORCH, device_type="cpu"):
    return jit.Target(device_type, torch, csrc)


def edit(path, old, new):
    """Change a file, and leave it looking older than any build, as unpacking an archive can."""
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, (0, 0))


def start_build(csrc):
    code = (
        "import pathlib, sys; from complexnorm._build import jit, toolchain;"
        "jit.Target('cpu', toolchain.Torch.imported(), pathlib.Path(sys.argv[1])).build()"
    )
    return subprocess.Popen([sys.executable, "-c", code, csrc], start_new_session=True)


def test_an_edit_rebuilds_only_what_it_affects(csrc, compiler):
    first = target(csrc).build()
    assert answer(first) == 42
    assert compiler.compiled() == UNITS

    for name, old, new, unit, result in [
        ("core/tens.h", "4", "7", "core-part.cpp", 72),
        ("cpu/part.cpp", "2", "3", "cpu-part.cpp", 73),
    ]:
        compiler.forget()
        edit(csrc / name, old, new)
        assert target(csrc).finished() is None
        assert answer(target(csrc).build()) == result
        assert compiler.compiled() == [unit]
    assert list(first.parent.glob("*.so")) == [target(csrc).finished()]


def test_a_build_is_found_again_only_by_those_whom_it_suits(csrc, compiler, monkeypatch, tmp_path):
    binary = target(csrc).build()
    assert binary.is_relative_to(tmp_path / "the cache")
    (csrc / "cpu/part.cpp").touch()
    (csrc / "cpu/.#part.cpp").symlink_to("an editor's lock")
    assert target(csrc).finished() == binary

    for change in ({"version": "2.99.0"}, {"cuda": "99.0"}, {"location": "/elsewhere"}):
        assert target(csrc, TORCH._replace(**change)).finished() is None
    monkeypatch.setenv("CXX", "another-compiler")
    assert target(csrc).finished() is None
    monkeypatch.delenv("CXX")
    assert target(csrc).finished() == binary
    edit(csrc / "manifest.json", "-O2", "-O1")
    assert target(csrc).finished() is None


def test_architectures_set_cuda_builds_apart_but_not_cpu_builds(csrc, monkeypatch):
    folders = {"cpu": set(), "cuda": set()}
    for architectures, host in [
        ("", "a"),
        ("8.0", "a"),
        ("8.0", "b"),
        ("native", "a"),
        ("native", "b"),
    ]:
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", architectures)
        monkeypatch.setattr("platform.node", lambda host=host: host)
        for device_type, seen in folders.items():
            seen.add(target(csrc, device_type=device_type)._folder)
    assert (len(folders["cpu"]), len(folders["cuda"])) == (1, 4)


def test_a_failed_build_shows_the_compilers_error_and_can_be_mended(csrc):
    edit(csrc / "cpu/part.cpp", "2", "undeclared_name")
    with pytest.raises(BuildError, match="undeclared_name") as caught:
        target(csrc).build()
    assert f"{csrc}/cpu/part.cpp:1:" in str(caught.value)
    assert target(csrc).finished() is None
    edit(csrc / "cpu/part.cpp", "undeclared_name", "5")
    assert answer(target(csrc).build()) == 45


def test_a_build_killed_midway_does_not_block_the_next(csrc, compiler, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "1")
    compiler.hold.touch()
    victim = start_build(csrc)
    wait_until(compiler.compiled)
    os.killpg(victim.pid, signal.SIGKILL)
    os.kill(compiler.events()[0]["pid"], signal.SIGKILL)  # ninja gives each job its own group
    victim.wait()
    compiler.hold.unlink()
    assert target(csrc).finished() is None
    assert answer(target(csrc).build()) == 42


def test_compilers_that_outlive_their_program_are_waited_for(csrc, compiler, capfd):
    compiler.hold.touch()
    victim = start_build(csrc)
    wait_until(compiler.compiled)
    victim.kill()
    victim.wait()
    with ThreadPoolExecutor() as pool:
        build = pool.submit(target(csrc).build)
        try:
            wait_until(lambda: build.done() or "waiting for" in capfd.readouterr().err)
        finally:
            compiler.hold.unlink()
        assert answer(build.result()) == 42
    assert compiler.compiled() == UNITS


def test_max_jobs_overrides_the_memory_budget(csrc, compiler, monkeypatch):
    monkeypatch.setenv("COMPLEXNORM_BUILD_MEMORY", "1GB")
    monkeypatch.setenv("MAX_JOBS", "2")
    compiler.hold.touch()
    with ThreadPoolExecutor() as pool:
        build = pool.submit(target(csrc).build)
        try:
            wait_until(lambda: build.done() or len(compiler.compiled()) >= 2)
        finally:
            compiler.hold.unlink()
        build.result()
    assert compiler.most_at_once() == 2


def test_the_cache_is_beside_torchs_own_by_default(monkeypatch, tmp_path):
    monkeypatch.delenv("TORCH_EXTENSIONS_DIR")
    assert (
        jit.writable_cache() == tmp_path / "caches/torch_extensions" / f"complexnorm-{os.getuid()}"
    )


@pytest.mark.parametrize("flaw", ["open to others", "a link", "another user's"])
def test_a_temporary_folder_that_is_not_private_is_never_used(flaw, monkeypatch, tmp_path):
    (tmp_path / "the cache").touch()  # a file, in which no folder can be made
    if flaw == "another user's":
        other_user = os.getuid() + 1
        monkeypatch.setattr(os, "getuid", lambda: other_user)
    folder = tmp_path / "tmp" / f"complexnorm-{os.getuid()}"
    if flaw == "a link":
        folder.symlink_to(tmp_path)
    else:
        folder.mkdir()
        folder.chmod(0o777 if flaw == "open to others" else 0o700)
    assert list(jit.existing_caches()) == []
    with pytest.raises(BuildError, match="TORCH_EXTENSIONS_DIR"):
        jit.writable_cache()
