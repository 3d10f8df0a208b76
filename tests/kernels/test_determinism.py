"""The same input gives the same bits, whatever the threads, the scratch limit or the pages."""

import re
from pathlib import Path

import pytest
import torch

import complexnorm as cn
from tests.support.per_sample import Norm
from tests.support.processes import run_python
from tests.support.steps import training_step

SHAPES = {
    "one channel": (3, 1, 20_000),
    "planes": (6, 7, 3001),
    "short planes": (700, 5, 17),
    "folded columns": (20_001, 3),
    "tiny planes": (2500, 5, 3),
    "wide columns": (1100, 300),
}
PER_SAMPLE = {
    "instance": Norm((5, 7, 3001), 7, slope=0.2),
    "one wide group": Norm((3, 300, 37), 1),
    "groups in columns": Norm((9, 300, 7), 50, slope=0.2),
    "activated groups as rows": Norm((300, 20, 7), 4, slope=0.2),
    "groups on short planes": Norm((300, 20, 7), 4),
    "groups on longer planes": Norm((70, 12, 37), 3),
    "few groups of many channels": Norm((3, 900, 200), 2),
    "short rows": Norm((3001, 13)),
    "rows": Norm((300, 1100)),
    "few long rows": Norm((70, 9000), statistic="rms"),
}
DTYPES = [torch.complex64, torch.complex128]


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SHAPES)
def test_thread_count_changes_no_bit(name, dtype, set_threads):
    results = []
    for threads in (1, 2, 3, 7):
        set_threads(threads)
        results.append(training_step(SHAPES[name], "cpu", dtype))
    torch.testing.assert_close(results[1:], results[:1] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", list(SHAPES)[1:])
def test_scratch_limit_changes_no_bit(name, dtype, device, isa):
    cn.scratch.reset_peak()
    expected = training_step(SHAPES[name], device, dtype)
    unlimited = cn.scratch.stats()["peak"]
    for limit in (unlimited * 3 // 4, unlimited * 2 // 5):
        cn.scratch.set_limit(limit)
        cn.scratch.reset_peak()
        torch.testing.assert_close(
            training_step(SHAPES[name], device, dtype), expected, rtol=0, atol=0
        )
        assert cn.scratch.stats()["peak"] <= limit


def per_sample_step(norm, device):
    x, g = (norm.sample(device, seed=seed) for seed in (0, 1))
    return norm.step(x, g, "complex", norm.parameters(device, torch.float64))


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("name", PER_SAMPLE)
def test_thread_count_changes_no_bit_of_a_per_sample_norm(name, set_threads):
    results = []
    for threads in (1, 2, 3, 7):
        set_threads(threads)
        results.append(per_sample_step(PER_SAMPLE[name], "cpu"))
    torch.testing.assert_close(results[1:], results[:1] * 3, rtol=0, atol=0)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("threads", [2, 3])
def test_threads_share_groups_that_they_do_not_divide(threads, set_threads):
    set_threads(threads)
    Norm((8, 37 * 4, 20), 37).check_sample("cpu")


@pytest.mark.parametrize("name", PER_SAMPLE)
def test_least_scratch_changes_no_bit_of_a_per_sample_norm(name, device, on_cuda_kernels):
    """Each error names a larger need, until the limit suffices."""
    cn.scratch.reset_peak()
    expected, limit = per_sample_step(PER_SAMPLE[name], device), 10
    unlimited = cn.scratch.stats()["peak"]
    while True:
        cn.scratch.set_limit(limit)
        cn.scratch.reset_peak()
        try:
            found = per_sample_step(PER_SAMPLE[name], device)
            break
        except RuntimeError as error:
            message = str(error)
        need = int(re.search(r"needs at least (\d+)", message)[1])
        assert need > limit
        limit = need
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert cn.scratch.stats()["peak"] <= limit
    if on_cuda_kernels:
        has_one_wave = name in ("rows", "groups on longer planes")  # their sums stay in registers
    else:
        has_one_wave = name.startswith(("few", "groups in columns"))  # which may be a single task
    assert limit < unlimited or has_one_wave


@pytest.mark.cpu_kernels
def test_environment_chooses_the_instruction_set_and_forbids_huge_pages():
    code = """
        import pathlib, torch, complexnorm as cn
        y = cn.ComplexBatchNorm(1)(torch.randn(2**21, 1, dtype=torch.complex64))
        middle, inside = y.data_ptr() + y.nbytes // 2, False
        for line in pathlib.Path("/proc/self/smaps").read_text().splitlines():
            head = line.split()[0]
            if "-" in head:
                inside = middle in range(*(int(end, 16) for end in head.split("-")))
            elif inside and head == "VmFlags:":
                print(cn.build_info()["cpu_isa"], "hg" in line.split())
    """
    plain = run_python(code, COMPLEXNORM_CPU_ISA="baseline", COMPLEXNORM_HUGE_PAGES="0")
    assert plain.stdout.split() == ["baseline", "False"]
    best = run_python(code, COMPLEXNORM_CPU_ISA="avx512")
    offered = Path("/sys/kernel/mm/transparent_hugepage").exists()
    assert best.stdout.split() == [cn.build_info()["cpu_isa"], str(offered)]
    unknown = run_python(code, check=False, COMPLEXNORM_CPU_ISA="sse9")
    assert "must be baseline, avx2 or avx512" in unknown.stderr
