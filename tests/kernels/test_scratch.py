"""Scratch is small, accounted for, and can be limited."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import complexnorm as cn
from tests.support import oracle
from tests.support.forms import channels_last, to_form
from tests.support.per_sample import Norm
from tests.support.processes import run_python
from tests.support.state import assert_state_equal, snapshot
from tests.support.steps import training_step


def peak_of_step(shape, device):
    cn.scratch.reset_peak()
    training_step(shape, device)
    return cn.scratch.stats()["peak"]


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (4096, 4096),
        ("4096", 4096),
        ("64MB", 64e6),
        ("1 GiB", 2**30),
        ("1.5kib", 1536),
        (None, None),
    ],
)
def test_limit_is_bytes_or_a_size(limit, expected):
    cn.scratch.set_limit(limit)
    stats = cn.scratch.stats()
    assert stats["limit"] == expected
    assert set(stats) == {"in_use", "peak", "cached", "limit"}


@pytest.mark.parametrize("limit", [-1, "lots", "", "1 XB", 1.5, True])
def test_bad_limit_is_refused_and_the_old_one_stays(limit):
    cn.scratch.set_limit(5000)
    with pytest.raises((TypeError, ValueError), match="64MB"):
        cn.scratch.set_limit(limit)
    assert cn.scratch.stats()["limit"] == 5000


@pytest.mark.parametrize("shape", [(2, 1000, 70), (2100, 1000)])
def test_256_kib_suffice_for_a_thousand_channels(shape, device):
    cn.scratch.set_limit("256 KiB")
    assert 0 < peak_of_step(shape, device) <= 256 * 1024


def test_scratch_stops_growing_with_the_activation(device):
    # Both are past the size at which either backend stops cutting a channel into more tiles.
    peaks = [peak_of_step((n, 1, 2**16), device) for n in (64, 128)]
    assert 0 < peaks[1] <= 1.05 * peaks[0]


@pytest.mark.parametrize("groups", [4, None])
def test_per_sample_scratch_is_small_and_grows_no_faster_than_the_batch(groups, device):
    peaks = []
    for batch in (2, 20):
        norm = Norm((batch, 16, 64, 64), groups)
        cn.scratch.reset_peak()
        norm.step(x := norm.sample(device), x, "complex", norm.parameters(device))
        peaks.append(cn.scratch.stats()["peak"])
    assert 0 < peaks[1] <= min(10 * peaks[0], x.nbytes / 3)


def test_little_is_kept_after_a_call_that_needed_much(device):
    assert peak_of_step((3, 20_000), device) > 2**20
    assert cn.scratch.stats()["cached"] <= 2**17
    cn.scratch.reset_peak()
    assert cn.scratch.stats()["peak"] == 0


@pytest.mark.parametrize("inplace", [False, True])
def test_error_states_a_need_that_suffices_and_nothing_is_touched(inplace, device):
    norm = cn.ComplexBatchNorm(3, inplace=inplace, device=device)
    x = oracle.sample((4, 3, 2050), device)  # on CUDA, smaller channels need no scratch
    state, original = snapshot(norm), x.clone()
    cn.scratch.set_limit(10)
    with pytest.raises(
        RuntimeError, match=r"needs at least \d+ bytes.*limit is 10 bytes"
    ) as caught:
        norm(x)
    assert cn.scratch.stats()["in_use"] == 0
    assert torch.equal(x, original)
    assert_state_equal(norm, state)
    cn.scratch.set_limit(int(re.search(r"needs at least (\d+)", str(caught.value))[1]))
    oracle.assert_close(norm(x), oracle.layer_output(norm, original))


def test_limit_of_zero_is_a_limit(device):
    cn.scratch.set_limit(0)
    with pytest.raises(RuntimeError, match="limit is 0 bytes"):
        training_step((4, 3, 2050), device)


def test_limit_holds_in_a_process_started_later():
    cn.scratch.set_limit(10)
    code = """
        import torch, complexnorm as cn
        cn.ComplexBatchNorm(3)(torch.randn(600, 3, dtype=torch.complex64))
    """
    assert "limit is 10 bytes" in run_python(code, check=False).stderr


def test_threads_may_call_layers_at_once(device):
    shapes = [(4, 3 + i, 300 * (i % 2) + 1) for i in range(8)]
    expected = [training_step(shape, device) for shape in shapes]
    cached = cn.scratch.stats()["cached"]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda shape: training_step(shape, device), shapes * 20))
        assert cn.scratch.stats()["cached"] <= cached + 4 * 2**16
    torch.testing.assert_close(found, expected * 20, rtol=0, atol=0)


def test_reported_limit_is_the_one_in_force(monkeypatch):
    cn.scratch.set_limit(5000)
    monkeypatch.setenv("COMPLEXNORM_SCRATCH_LIMIT", "1")  # too late to count
    assert cn.scratch.stats()["limit"] == 5000


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("norm", "arrange"),
    [
        (Norm((16739, 8), 1), None),
        (Norm((7, 1024, 15), 8), None),
        (Norm((17, 1024, 9), 512), None),
        (Norm((574, 32, 8), 32), None),
        (Norm((800, 16, 8), 4, slope=0.2), None),
        (Norm((23, 512, 3, 3), 512), channels_last),
        (Norm((2, 65536), statistic="rms"), None),
        (Norm((17, 8192), statistic="rms"), None),
    ],
)
def test_scratch_is_less_than_the_input_and_four_times_the_parameters(norm, arrange, dtype):
    z, parameters = oracle.sample(norm.shape), norm.parameters("cpu", weight="gain")
    x = to_form(arrange(z) if arrange else z, "last", dtype)
    cn.scratch.reset_peak()
    norm.step(x, x, "last", parameters)
    assert cn.scratch.stats()["peak"] < x.nbytes + 4 * sum(p.nbytes for p in parameters)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(
    "norm", [Norm((64, 512, 9), 32), Norm((32, 4096, 4), 4096), Norm((40, 2000))], ids=str
)
def test_a_few_kilobytes_suffice_for_rows_and_change_no_bit(norm):
    x, parameters = norm.sample("cpu"), norm.parameters("cpu")
    expected = norm.step(x, x.flip(0), "complex", parameters)
    cn.scratch.set_limit("4 KiB")
    torch.testing.assert_close(
        norm.step(x, x.flip(0), "complex", parameters), expected, rtol=0, atol=0
    )
