"""The compiled kernels have the shape that reaching the memory roofline needs.

The tests of the schedule hold the compiler to an order and a number of instructions. They are for
sm_80, sm_89 and sm_90 alone.
"""

import itertools

import pytest

from complexnorm._backends import loader

from . import machine_code
from .formats import FORMATS
from .machine_code import vector_loads_before_a_wait

# For each kernel that loops over the samples: whether it reduces them, and whether it stores them.
PASSES = {
    "moments_kernel": (True, False),
    "gradient_sums_kernel": (True, False),
    "forward_kernel": (False, True),
    "backward_kernel": (False, True),
    "fused_forward_kernel": (True, True),
    "fused_backward_kernel": (True, True),
    "rows_parameters_kernel": (True, False),
    "mod_relu_forward_kernel": (False, True),
    "mod_relu_backward_kernel": (False, True),  # it sums in the loop that stores
}
# The kernels that hold their samples in registers, with the number of tensors that they read.
HELD = {"rows_forward_kernel": 1, "rows_backward_kernel": 2}
FLOAT64 = ("DFMA", "DADD", "DMUL", "F2F.F64")

# Of a multiprocessor. Registers are granted to a thread in eights, and each block also takes 1 KiB
# of shared memory for the system.
REGISTERS = 65536
SHARED_KIB = {"sm_75": 64, "sm_80": 164, "sm_89": 100, "sm_90": 228, "sm_120": 100}
# The oldest and the newest cards may spill a few registers, which costs only a little speed.
SPILLED_BYTES = {"sm_75": 32, "sm_120": 32}
BLOCK = 256
ANY_ROWS = "(RowKind)0"


@pytest.fixture(scope="module", params=loader.binary("cuda").architectures)
def architecture(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(architecture):
    return machine_code.kernels(loader.binary("cuda").__file__, architecture)


@pytest.fixture(scope="module")
def passes(kernels):
    """Each kernel that loops over the samples, with its hot loops."""
    walking = (kernel for kernel in kernels if "Format<" in kernel.name)
    found = [(kernel, hot_loops(kernel)) for kernel in walking if kernel.template not in HELD]
    assert {kernel.template for kernel, _ in found} == set(PASSES)
    for kernel, loops in found:
        assert len(loops) >= sum(PASSES[kernel.template]), kernel.name
    return found


def count(instructions, *prefixes):
    return sum(instruction.opcode.startswith(prefixes) for instruction in instructions)


def hot_loops(kernel):
    """The loops that load vectors.

    nvcc puts rare paths at a kernel's end. The way back looks like a loop, but overlaps one.
    """
    loops = []
    for loop in kernel.loops():
        if count(loop, "LDG.E.128") and (not loops or loops[-1][-1].address < loop[0].address):
            loops.append(loop)
    return loops


def from_first_vector_load(instructions):
    return list(itertools.dropwhile(lambda i: not i.opcode.startswith("LDG.E.128"), instructions))


def least_in_flight(kernel):
    return 4 if "<float" in kernel.name else 2


def test_no_kernel_spills_or_uses_local_memory(kernels, architecture):
    for kernel in kernels:
        assert kernel.resources["STACK"] <= SPILLED_BYTES.get(architecture, 0), kernel.name
        assert kernel.resources["LOCAL"] == 0, kernel.name


def test_no_kernel_uses_atomics_whose_order_could_vary(kernels):
    for kernel in kernels:
        assert count(kernel.instructions, "ATOM", "RED") == 0, kernel.name


def test_registers_and_shared_memory_allow_several_blocks(kernels, architecture):
    for kernel in kernels:
        registers = -(-kernel.resources["REG"] // 8) * 8
        by_registers = REGISTERS // (registers * BLOCK)
        by_shared_memory = 1024 * SHARED_KIB[architecture] // (kernel.resources["SHARED"] + 1024)
        # The float64 algebra and modReLU's division would rather not spill.
        has_algebra = kernel.name.startswith(
            ("finish_", "fused_", "rows_", "mod_relu_", "invertibility_")
        )
        least = 2 if has_algebra else 4
        assert by_registers >= least, kernel.name
        # Turing has so little shared memory that it holds half as many blocks of some kernels.
        assert by_shared_memory >= (least // 2 if architecture == "sm_75" else least), kernel.name


def test_hot_loops_store_128_bits_and_neither_divide_nor_wait_for_other_warps(passes):
    for kernel, loops in passes:
        _, stores = PASSES[kernel.template]
        assert any(count(loop, "STG.E.128") for loop in loops) == stores, kernel.name
        slow = ("BAR",) if kernel.name.startswith("mod_relu_") else ("MUFU", "BAR")
        assert not any(count(loop, *slow) for loop in loops), kernel.name


def test_schedule_no_partial_pack_holds_up_the_vector_loads_of_a_hot_loop(passes):
    for kernel, loops in passes:
        in_flight = [vector_loads_before_a_wait(from_first_vector_load(loop)) for loop in loops]
        assert in_flight == [count(loop, "LDG.E.128") for loop in loops], kernel.name
        assert max(in_flight) >= least_in_flight(kernel), kernel.name


def test_schedule_first_loads_do_not_wait_for_coefficients(passes):
    for kernel, _ in passes:
        code = kernel.instructions
        if kernel.template in (
            "gradient_sums_kernel",
            "fused_backward_kernel",
            "rows_parameters_kernel",
        ):
            # The first warp fetches its coefficients before it loads. The others branch past that.
            rest = from_first_vector_load(code)
            assert count(code, "BAR") == count(rest, "BAR"), kernel.name
            code = rest
        assert vector_loads_before_a_wait(code) >= least_in_flight(kernel), kernel.name


def test_schedule_rows_request_all_their_samples_before_they_wait(kernels):
    held = [kernel for kernel in kernels if kernel.template in HELD]
    assert len(held) == 2 * (len(FORMATS) + 2 * 6)  # all but float64 have two more for whole rows
    for kernel in held:
        vectors = 6 if "double" in kernel.name else 8 if "<float" in kernel.name else 4
        in_flight = vector_loads_before_a_wait(kernel.instructions)
        assert in_flight == vectors * HELD[kernel.template], kernel.name
        assert count(kernel.instructions, "STG.E.128") >= vectors, kernel.name


def test_schedule_whole_rows_store_a_pack_in_few_instructions_and_know_where_their_parameters_lie(
    kernels,
):
    whole = [k for k in kernels if k.template in HELD and ANY_ROWS not in k.name]
    assert whole
    for kernel in whole:
        assert count(kernel.instructions, "LD.") == 0, kernel.name
        if kernel.name.startswith("rows_forward_kernel<Rows<Format<float, true>"):
            code = enumerate(kernel.instructions)
            first, *_, last = stores = [
                i for i, each in code if each.opcode.startswith("STG.E.128")
            ]
            assert (last - first) / (len(stores) - 1) <= 50, kernel.name


def test_the_rows_parameter_gradients_use_float64_only_to_flush(passes):
    """A flush widens and adds each of seven sums."""
    for kernel, loops in passes:
        if kernel.template == "rows_parameters_kernel" and "double" not in kernel.name:
            for loop in loops:
                assert count(loop, *FLOAT64) <= 2 * 7, kernel.name
                assert count(loop, "LDG.E.64", "STG") == 0, kernel.name


@pytest.mark.parametrize(("stored", "most"), [("float", 170), ("BFloat16", 275)])
@pytest.mark.parametrize("order", ["Planes", "Columns"])
def test_schedule_whole_rounds_of_moments_are_short_and_test_no_mask(
    order, stored, most, passes, architecture
):
    name = f"moments_kernel<{order}<Format<{stored}, true> > >"
    (loops,) = (loops for kernel, loops in passes if kernel.name == name)
    whole = min((loop for loop in loops if count(loop, "LDG.E.128") == 4), key=len)
    # Before sm_90, nvcc puts the exit of the columns' loop in its middle, and the loop is longer.
    exits = int(order == "Columns" and architecture != "sm_90")
    assert len(whole) <= most + 14 * exits
    # A round of float32 is half of what one sum may take, so every other one skips the flush.
    assert count(whole, "BRA") <= exits + 2 * (stored == "float")


def test_applying_to_narrower_data_needs_no_float64(passes):
    for kernel, loops in passes:
        for loop in loops:
            if count(loop, "STG.E.128") and kernel.template != "mod_relu_backward_kernel":
                assert bool(count(loop, *FLOAT64)) == ("double" in kernel.name), kernel.name


def test_first_pass_over_narrower_data_uses_float64_only_to_flush(passes):
    """A flush widens and adds each of five sums. test_traffic.py shows when a second pass runs."""
    for kernel, loops in passes:
        if (
            kernel.template in ("moments_kernel", "fused_forward_kernel")
            and "double" not in kernel.name
        ):
            reducing = [loop for loop in loops if not count(loop, "STG")]
            *firsts, second = sorted(reducing, key=lambda loop: count(loop, *FLOAT64))
            assert firsts, kernel.name
            for first in firsts:
                assert count(first, "FFMA") >= 3 * 8, kernel.name  # three for each sample
                assert count(first, *FLOAT64) <= 2 * 5, kernel.name
            assert count(second, "DFMA") > 0, kernel.name


def test_reductions_go_through_warp_shuffles(passes):
    for kernel, loops in passes:
        reduces, _ = PASSES[kernel.template]
        transposing = sum(count(loop, "SHFL") for loop in loops)
        assert not reduces or count(kernel.instructions, "SHFL") > transposing, kernel.name
