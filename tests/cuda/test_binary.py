"""The real CUDA binary loads and registers itself, with or without a card."""

import os
import re
import subprocess

import pytest

from complexnorm._backends import loader
from tests.support.processes import run_python

from .machine_code import cuobjdump

OPS = (
    "batch_norm",
    "batch_norm_backward",
    "_forward",
    "_backward",
    "_update",
    "_modrelu",
    "_modrelu_backward",
)


@pytest.fixture(scope="module")
def binary():
    return loader.binary("cuda")


@pytest.mark.parametrize("allowed", [True, False])
def test_loading_registers_every_op_for_cuda_and_does_not_start_the_driver(allowed):
    code = f"""
        import complexnorm, torch

        for op in {OPS}:
            print(torch._C._dispatch_has_kernel_for_dispatch_key("complexnorm::" + op, "CUDA"))
        assert not torch.cuda.is_initialized()
    """
    result = run_python(code, COMPLEXNORM_CUDA=str(int(allowed)))
    assert result.stdout.split() == [str(allowed)] * len(OPS)


def test_architectures_are_those_asked_for_with_ptx_for_later_cards(binary):
    asked = re.findall(r"(\d+)\.(\d)", os.environ["TORCH_CUDA_ARCH_LIST"])
    expected = [f"sm_{major}{minor}" for major, minor in asked]
    assert binary.architectures == expected
    assert set(re.findall(r"sm_\d+", cuobjdump("--list-elf", binary.__file__))) == set(expected)
    assert set(re.findall(r"sm_\d+", cuobjdump("--list-ptx", binary.__file__))) == {expected[-1]}


def imported_symbols(binary):
    command = ["nm", "--dynamic", "--demangle", "--undefined-only", binary.__file__]
    lines = subprocess.check_output(command, text=True).splitlines()
    return {line.split(maxsplit=1)[1].split("@")[0] for line in lines}


def test_binary_needs_only_the_stable_abi_of_torch(binary):
    symbols = imported_symbols(binary)
    assert "aoti_torch_get_current_cuda_stream" in symbols
    assert not [name for name in symbols if re.match(r"(at|c10|torch)::", name)]


def test_binary_cannot_wait_allocate_or_copy_and_so_break_a_graph_capture(binary):
    used = {name for name in imported_symbols(binary) if re.match(r"cu(da)?[A-Z]", name)}
    assert used - {"cudaLaunchKernel"} == {
        "cudaFuncGetAttributes",
        "cudaLaunchKernelExC",
        "cudaGetErrorString",
        "cudaGetLastError",
    }
