"""Checkouts, environments and a watched compiler for the tests of building."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
OLDEST_TORCH, NEWEST_TORCH = "2.11.0", "2.16.0"  # as in install.mk

FIRST_CUDA_CALL = """
import torch, complexnorm as cn
with torch._subclasses.FakeTensorMode():
    x = torch.empty(4, 3, 2, device="cuda")
    cn.ops.complex_batch_norm((x, x), None, None, training=True)
"""

TRAIN_A_STEP = """
import torch, complexnorm as cn
norm = cn.ComplexBatchNorm1d(3)
y = norm(5 * torch.randn(64, 3, dtype=torch.complex64) + 2)
y.abs().square().mean().backward()
torch.optim.SGD(norm.parameters(), lr=0.1).step()
assert abs(y.abs().square().mean() - 1) < 1e-3
assert norm.weight[:, 0, 0].lt(0.5**0.5 - 0.01).all()
print(cn.build_info()["source"], cn.build_info()["cpu_isa"] is not None, cn.__file__)
"""

# Builds in a second. As in csrc, two sources have the same name.
_STAND_IN = {
    "core/tens.h": "constexpr int kTens = 4;\n",
    "core/part.cpp": '#include "core/tens.h"\nint tens() { return kTens; }\n',
    "autograd/fast_path.cpp": "#error the toy has no fast path\n",
    "cpu/part.cpp": "int ones() { return 2; }\n",
    "binding/cpu_module.cpp": """
        #include <Python.h>
        int tens();
        int ones();
        #pragma GCC visibility push(default)
        extern "C" int answer() { return 10 * tens() + ones(); }
        PyMODINIT_FUNC PyInit__cpu() {
          static PyModuleDef module{PyModuleDef_HEAD_INIT, "_cpu", {}, -1, {}, {}, {}, {}, {}};
          return PyModule_Create(&module);
        }
    """,
}


def copy_checkout(folder, stand_in=False):
    """A checkout with nothing built. With `stand_in`, its C++ is a toy that gives 42."""
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__", "*.egg-info")
    for name in ("python", "csrc"):
        shutil.copytree(ROOT / name, folder / name, ignore=unbuilt)
    for name in (
        "setup.py",
        "build_backend.py",
        "pyproject.toml",
        "MANIFEST.in",
        "README.md",
        "LICENSE",
    ):
        shutil.copy(ROOT / name, folder)
    if stand_in:
        for path in list((folder / "csrc").rglob("*.*")):
            if path.name != "manifest.json":
                path.unlink()
        for name, text in _STAND_IN.items():
            (folder / "csrc" / name).write_text(textwrap.dedent(text))
    return folder


def answer(binary):
    return ctypes.CDLL(str(binary)).answer()


def is_setting(name):
    """Whether a variable of the developer's shell would change what a test builds."""
    prefixes = ("COMPLEXNORM_", "_COMPLEXNORM_", "TORCH_", "CUDA_HOME", "CUDA_PATH", "NVCC_")
    return name.startswith(prefixes)


def run(*command, cwd, check=True, **variables):
    """Run a command that cannot see this checkout. A variable given as None is unset."""
    inherited = {name: value for name, value in os.environ.items() if not is_setting(name)}
    variables = {**inherited, "PYTHONPATH": None, **variables}
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={name: str(value) for name, value in variables.items() if value is not None},
        capture_output=True,
        text=True,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def virtual_environment(folder, borrowed=SITE_PACKAGES):
    """The Python of a new environment, which sees the packages in `borrowed`, such as torch."""
    run(sys.executable, "-m", "venv", *(["--without-pip"] if borrowed else []), folder, cwd=ROOT)
    if borrowed:
        (site_packages(folder) / "borrowed.pth").write_text(f"{borrowed}\n")
    return folder / "bin" / "python"


def site_packages(environment):
    return next(environment.glob("lib/python*/site-packages"))


def packages_with_torch(version):
    """A site-packages with a CUDA build of torch, which is kept in build/ for its size."""
    kept = f"build/torch-{version}"
    run("make", f"VENV={kept}", f"TORCH={version}", f"{kept}/.torch-{version}", cwd=ROOT)
    return site_packages(ROOT / kept)


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def fake_toolkit(home, release="99.1", target=".", compiles=True):
    answers = f"""case $1 in
        --version) echo "Cuda compilation tools, release {release}, V{release}.88";;
        --list-gpu-code) echo sm_50 sm_75 sm_80 sm_86 sm_90;;
        --dryrun) echo '#$ _HERE_={home}/bin' >&2;;
        *) {"exit 0" if compiles else "echo 'cicc: not found' >&2; exit 127"};;
    esac"""
    script(home / "bin/nvcc", answers)
    for name in ("include/cuda_runtime.h", f"lib/libcudart.so.{release.partition('.')[0]}"):
        (home / target / name).parent.mkdir(parents=True)
        (home / target / name).touch()
    return home


def make_read_only(*folders):
    """Returns the words to put before a command so that it is bound by this, even as root."""
    for folder in folders:
        for path in (folder, *folder.rglob("*")):
            path.chmod(path.stat().st_mode & ~0o222)
    return ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []


def wait_until(condition):
    while not condition():  # pytest-timeout ends a wait that is in vain
        time.sleep(0.02)


class WatchedCompiler:
    """The real compiler, behind a script that records each translation unit and can be held."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.path, self.hold, self._log = folder / "g++", folder / "hold", folder / "log"
        script = Path(__file__).with_name("watched_compiler.py").read_text()
        self.path.write_text(f"#!{sys.executable} -IS\n{script}")
        self.path.chmod(0o755)
        self.forget()

    def forget(self):
        self._log.write_text("")

    def events(self, kind=None):
        events = map(json.loads, self._log.read_text().split("\n")[:-1])
        return [event for event in events if kind in (None, event["kind"])]

    def compiled(self):
        return sorted(event["source"] for event in self.events("start"))

    def most_at_once(self):
        running = most = 0
        for event in self.events():
            running += 1 if event["kind"] == "start" else -1
            most = max(most, running)
        return most
