"""Finding the tools, choosing the architectures and counting the jobs."""

import os
import sys

import pytest

from complexnorm._build import jobs, toolchain
from complexnorm._build.toolchain import BuildError, NoToolkitError, Torch

GB = 10**9
CUDA_TORCH = Torch("2.13.0+cu990", "99.0", "")


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def toolkit(home, release="99.1", codes="sm_75 sm_80 sm_86 sm_90"):
    answers = f"""case $1 in
        --version) echo "Cuda compilation tools, release {release}, V{release}.88";;
        --list-gpu-code) echo {codes};;
        --dryrun) echo '#$ TOP={home}/bin/..' >&2;;
    esac"""
    script(home / "bin/nvcc", answers)
    (home / "include").mkdir()
    (home / "include/cuda_runtime.h").touch()
    return home


def test_the_toolkit_is_found_behind_a_wrapper_script(tmp_path, monkeypatch):
    home = toolkit(tmp_path / "the toolkit")
    script(tmp_path / "bin/nvcc", f'exec "{home}/bin/nvcc" "$@"')
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert toolchain.find_toolkit(CUDA_TORCH) == home


def test_cuda_home_is_not_overruled_even_if_it_does_not_match(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(toolkit(tmp_path / "new") / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(toolkit(tmp_path / "old", release="98.4")))
    with pytest.raises(NoToolkitError, match=r"CUDA 99 toolkit.*old is CUDA 98\.4.*CUDA_HOME"):
        toolchain.find_toolkit(CUDA_TORCH)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(NoToolkitError, match="lacks nvcc"):
        toolchain.find_toolkit(CUDA_TORCH)


def test_a_toolkit_is_no_use_to_a_torch_without_cuda(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(toolkit(tmp_path / "cuda")))
    with pytest.raises(NoToolkitError, match="Install a CUDA build of torch"):
        toolchain.find_toolkit(CUDA_TORCH._replace(cuda=None))


def test_architectures_are_the_users_or_the_common_ones_that_nvcc_knows(tmp_path, monkeypatch):
    home = toolkit(tmp_path / "cuda")
    assert toolchain.environment(home)["TORCH_CUDA_ARCH_LIST"] == "7.5;8.0;9.0+PTX"
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6 Hopper")
    assert toolchain.environment(home)["TORCH_CUDA_ARCH_LIST"] == "8.6 Hopper"


@pytest.mark.parametrize(
    ("remove", "cure"),
    [
        (lambda patch: patch.setenv("CXX", "no-such-compiler"), "Install GCC or Clang"),
        (lambda patch: patch.setattr("sysconfig.get_path", lambda _: os.devnull), "python3-dev"),
        (lambda patch: patch.setattr(sys, "platform", "win32"), "MSVC"),
    ],
)
def test_a_missing_tool_names_its_cure(remove, cure):
    with pytest.MonkeyPatch.context() as patch:
        remove(patch)
        with pytest.raises(BuildError, match=f"{cure}.*COMPLEXNORM_BACKEND=reference"):
            toolchain.check_compiler()


def test_torch_is_accepted_from_2_11_on():
    for version in ("2.11.0a0+git1234", "2.100.0", "3.0.0"):
        Torch(version, None, "").check()
    for version in ("2.10.0+cu128", "2.9.1", "1.13.1"):
        with pytest.raises(ImportError, match=r"needs torch 2\.11 or newer.*Upgrade"):
            Torch(version, None, "").check()


@pytest.mark.parametrize(
    ("available", "budget", "max_jobs", "expected"),
    [
        (3.9 * GB, "", "", 3),
        (0, "", "", 1),
        (500 * GB, "", "", 16),
        (500 * GB, "1GB", "", 1),
        (500 * GB, "0", "", 1),
        (1 * GB, "4 GiB", "", 4),
        (1 * GB, "1GB", "24", 24),
    ],
)
def test_jobs_follow_memory_and_cores(available, budget, max_jobs, expected, monkeypatch):
    monkeypatch.setattr(jobs, "available_memory", lambda: int(available))
    monkeypatch.setattr(jobs, "_cores", lambda: 16)
    monkeypatch.setenv("COMPLEXNORM_BUILD_MEMORY", budget)
    monkeypatch.setenv("MAX_JOBS", max_jobs)
    assert toolchain.environment(None)["MAX_JOBS"] == str(expected)


@pytest.mark.parametrize("value", ["0", "-1", "many"])
def test_max_jobs_that_would_lift_the_limit_is_refused(value, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", value)
    with pytest.raises(ValueError, match=f"MAX_JOBS.*{value}"):
        jobs.job_count()


MACHINE = {"proc/meminfo": "MemTotal: 99000000 kB\nMemAvailable: 50000000 kB"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param({}, 2 * GB, id="no proc"),
        pytest.param(MACHINE, 50_000_000 * 1024, id="no limit"),
        pytest.param(
            {
                **MACHINE,
                "proc/self/cgroup": "0::/job/step",
                "sys/fs/cgroup/job/step/memory.max": "max",
                "sys/fs/cgroup/job/memory.max": 8 * GB,
                "sys/fs/cgroup/job/memory.current": 7 * GB,
                "sys/fs/cgroup/job/memory.stat": f"anon {5 * GB}\ninactive_file {2 * GB}",
            },
            3 * GB,
            id="cgroup 2, limited by a parent",
        ),
        pytest.param(
            {
                **MACHINE,
                "proc/self/cgroup": "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GB,
                "sys/fs/cgroup/memory/memory.usage_in_bytes": 1 * GB,
            },
            3 * GB,
            id="cgroup 1, in a container",
        ),
    ],
)
def test_available_memory_is_the_tightest_bound(files, expected, tmp_path):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert jobs.available_memory(tmp_path) == expected
