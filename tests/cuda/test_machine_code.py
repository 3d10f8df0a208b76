"""The compiled kernels have the shape that reaching the memory roofline needs."""

import pytest

from complexnorm._kernels import loader

from . import machine_code

# For each pass: whether it stores samples.
PASSES = {
    "moments_kernel": False,
    "gradient_sums_kernel": False,
    "forward_kernel": True,
    "backward_kernel": True,
}

# Of a multiprocessor. Registers are granted to a thread in eights, and each block also takes 1 KiB
# of shared memory for the system.
THREADS, REGISTERS, SHARED_BYTES = 2048, 65536, {"sm_80": 164 * 1024, "sm_90": 228 * 1024}
BLOCK = 256


@pytest.fixture(scope="module", params=SHARED_BYTES)
def architecture(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(architecture):
    return machine_code.kernels(loader.binary("cuda").__file__, architecture)


@pytest.fixture(scope="module")
def passes(kernels):
    """Each pass over memory, with its hot loop: the one that loads the most."""
    found = [
        (kernel, max(kernel.loops(), key=lambda loop: count(loop, "LDG")))
        for kernel in kernels
        if kernel.name.split("<")[0] in PASSES
    ]
    assert len(found) == len(PASSES) * 2 * 8  # in both orders and every format
    return found


def count(instructions, *prefixes):
    return sum(instruction.opcode.startswith(prefixes) for instruction in instructions)


def test_no_kernel_spills_or_uses_local_memory(kernels):
    for kernel in kernels:
        assert kernel.resources["STACK"] == kernel.resources["LOCAL"] == 0, kernel.name
        assert count(kernel.instructions, "LDL", "STL") == 0, kernel.name


def test_no_kernel_uses_atomics_whose_order_could_vary(kernels):
    for kernel in kernels:
        assert count(kernel.instructions, "ATOM", "RED") == 0, kernel.name


def test_registers_and_shared_memory_allow_half_occupancy(kernels, architecture):
    for kernel in kernels:
        registers = -(-kernel.resources["REG"] // 8) * 8
        by_registers = REGISTERS // (registers * BLOCK)
        by_shared_memory = SHARED_BYTES[architecture] // (kernel.resources["SHARED"] + 1024)
        # The float64 algebra would rather not spill, and is in kernels that have few blocks.
        least = 1 / 4 if kernel.name.startswith("finish_") else 1 / 2
        assert min(by_registers, by_shared_memory) * BLOCK >= least * THREADS, kernel.name


def test_hot_loops_keep_several_128_bit_loads_in_flight_and_store_128_bits(passes):
    for kernel, loop in passes:
        assert count(loop, "LDG.E.128") >= (4 if "<float" in kernel.name else 2), kernel.name
        assert bool(count(loop, "STG.E.128")) == PASSES[kernel.name.split("<")[0]], kernel.name


def test_hot_loops_neither_divide_nor_wait_for_other_warps(passes):
    for kernel, loop in passes:
        assert count(loop, "MUFU", "BAR") == 0, kernel.name


def test_applying_to_narrower_data_needs_no_float64(passes):
    for kernel, _ in passes:
        if PASSES[kernel.name.split("<")[0]]:
            uses_float64 = count(kernel.instructions, "DFMA", "DADD", "DMUL", "F2F.F64") > 0
            assert uses_float64 == ("double" in kernel.name), kernel.name


def test_reductions_go_through_warp_shuffles(passes):
    for kernel, _ in passes:
        if not PASSES[kernel.name.split("<")[0]]:
            assert count(kernel.instructions, "SHFL") >= 12, kernel.name
