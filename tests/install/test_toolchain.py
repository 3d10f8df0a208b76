"""Checking torch and the compiler, and counting the parallelism."""

import os

import pytest

from complexnorm._build import toolchain
from complexnorm._build.toolchain import BuildError, Torch

GB = 10**9


@pytest.mark.parametrize(
    ("remove", "cure"),
    [
        (lambda patch: patch.setenv("CXX", "no-such-compiler"), "Install GCC or Clang"),
        (lambda patch: patch.setattr("sysconfig.get_path", lambda _: os.devnull), "python3-dev"),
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
    monkeypatch.setattr(toolchain, "available_memory", lambda: int(available))
    monkeypatch.setattr(toolchain, "_cores", lambda: 16)
    monkeypatch.setenv("COMPLEXNORM_BUILD_MEMORY", budget)
    monkeypatch.setenv("MAX_JOBS", max_jobs)
    assert toolchain.environment()["MAX_JOBS"] == str(expected)


@pytest.mark.parametrize("value", ["0", "-1", "many"])
def test_max_jobs_that_would_lift_the_limit_is_refused(value, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", value)
    with pytest.raises(ValueError, match=f"MAX_JOBS.*{value}"):
        toolchain.job_count()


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
    assert toolchain.available_memory(tmp_path) == expected
