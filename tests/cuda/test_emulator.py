"""The emulator reports every kind of fault that it claims to, and passes correct kernels."""

import ctypes
from typing import NamedTuple

import pytest
import torch

from . import emulation

COUNT = 128  # as in emulator/faulty_kernels.cu
FAULTS = {
    "read_past_the_end": "out-of-bounds read",
    "read_before_the_start": "out-of-bounds read",
    "write_past_the_end": "out-of-bounds write",
    "write_to_an_input": "write to an input",
    "vector_over_the_tail": "out-of-bounds read",
    "misaligned_vector": "misaligned access",
    "uninitialised_global": "uninitialised read of global memory",
    "uninitialised_shared": "uninitialised read of shared memory",
    "shared_index_out_of_range": "index out of range",
    "no_barrier_before_reading": "race: read of what another thread wrote",
    "no_barrier_before_reuse": "race: write to what another thread read",
    "threads_write_one_place": "race: two threads write one place",
    "blocks_write_one_place": "race: two blocks write one place",
    "block_reads_another_blocks_result": "race: read of what another block wrote",
    "block_overwrites_what_another_read": "race: write to what another block read",
    "divergent_barrier": "divergent barrier",
    "two_different_barriers": "divergent barrier",
    "shuffle_with_an_exited_lane": "divergent shuffle",
    "offset_overflows_32_bits": "signed overflow",
}


class Outcome(NamedTuple):
    diagnosis: str | None
    output: torch.Tensor
    traffic: list[int]  # as in emulation.Launch


@pytest.fixture(scope="module")
def run():
    path = emulation.ROOT / "build/faulty-kernels/kernels.so"
    emulation.build_library(path, [emulation.EMULATOR / "faulty_kernels.cu"])
    run_kernel = ctypes.CDLL(str(path)).run_kernel
    run_kernel.restype = ctypes.c_char_p

    def run(name, faulty=False, grid=(2, 1), threads=64):
        _, given, _, output, _ = torch.zeros(5, COUNT)  # with undeclared memory around each
        given.copy_(torch.arange(COUNT))
        shape, traffic = (ctypes.c_uint * 3)(*grid, threads), (ctypes.c_uint64 * 7)()
        pointers = (ctypes.c_void_p(t.data_ptr()) for t in (given, output))
        diagnosis = run_kernel(name.encode(), faulty, shape, *pointers, traffic)
        return Outcome(diagnosis and diagnosis.decode(), output, list(traffic))

    return run


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_reported_and_the_kernel_passes_without_it(name, run):
    assert (run(name, faulty=True).diagnosis or "").startswith(FAULTS[name])
    assert run(name).diagnosis is None


@pytest.mark.parametrize(
    "shape",
    [
        {"grid": (0, 1)},
        {"grid": (2**31, 1)},
        {"grid": (1, 65536)},
        {"threads": 0},
        {"threads": 1025},
    ],
    ids=str,
)
def test_invalid_launch_is_refused(shape, run):
    assert run("copy_vectors", **shape).diagnosis.startswith("invalid launch")


def test_shuffles_move_values_within_a_warp(run):
    sums = torch.arange(float(COUNT)).view(-1, 32).sum(1)
    assert torch.equal(run("sum_over_warp").output, sums.repeat_interleave(32))


def test_bytes_are_counted_by_direction_and_width(run):
    assert run("copy_vectors").traffic[:4] == [4 * COUNT, 0, 4 * COUNT, 0]
    assert run("sum_over_warp").traffic[:4] == [0, 4 * COUNT, 0, 4 * COUNT]


def test_sectors_are_counted_for_each_load_of_a_warp(run):
    vectors = COUNT // 4
    assert run("copy_vectors").traffic[4:] == [vectors // 2, vectors, 0]
    assert run("read_half_sectors").traffic[4:] == [vectors, vectors // 2, 0]
    assert run("read_twice").traffic[4:] == [0, 0, 2 * 4]


def test_a_broadcast_counts_once_a_block_and_a_second_pass_twice(run):
    assert run("broadcast").traffic[1] == 2 * 4
    assert run("read_twice").traffic[1] == 2 * 4 * COUNT
