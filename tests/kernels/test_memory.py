"""Nothing leaks, nothing waits for the garbage collector, and backward keeps what it says."""

import ctypes
import gc
import os
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.support import oracle
from tests.support.processes import run_python


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def live_tensors():
    return sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{i}", ctypes.c_size_t) for i in range(10)]


def allocated_bytes():
    """From glibc. A small leak would hide in the free space that resident memory includes."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    info = mallinfo()
    return info.field4 + info.field7  # in mapped regions, and in the heaps


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_two_thousand_steps_leave_memory_flat(training, backward, inplace, device):
    norm = cn.ComplexBatchNorm(4, activation=nn.PReLU(), inplace=inplace, device=device)
    norm.train(training)
    x = oracle.sample((4, 4, 16), device).requires_grad_()

    def resident_growth(steps):
        before = resident_bytes()
        for _ in range(steps):
            y = norm(x.clone())
            if backward:
                y.backward(x.detach())
        return resident_bytes() - before

    resident_growth(200)
    tensors, allocated = live_tensors(), allocated_bytes()
    # A leak shows in every round. One alone may grow because Linux fills huge pages meanwhile.
    assert min(resident_growth(500) for _ in range(4)) < 2**17
    assert allocated_bytes() - allocated < 2_000 * 16  # under malloc's smallest block for each step
    assert live_tensors() == tensors


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("backward", [False, True])
def test_tensors_die_with_their_last_reference(backward, inplace, device, backend):
    norm = cn.ComplexBatchNorm(4, activation=nn.PReLU(), inplace=inplace, device=device)
    x = oracle.sample((4, 4, 16), device).requires_grad_().clone()
    y = norm(x)
    if backward:
        y.backward(torch.ones_like(y))
    watched = [weakref.ref(t) for t in (x, y, x.untyped_storage(), y.untyped_storage(), norm)]
    del x, y, norm
    assert [reference() for reference in watched] == [None] * 5


def saved_storages(model, x):
    """The size of every storage that a forward saves for backward, by its address."""
    saved = {}

    def record(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        model(x)
    return saved


@pytest.mark.parametrize(("inplace", "per_block"), [(True, 1), (False, 2)])
@pytest.mark.parametrize("activation", [nn.LeakyReLU, nn.PReLU])
def test_conv_norm_activation_block_saves_one_activation_in_place_and_else_two(
    activation, inplace, per_block, device
):
    def block():
        norm = cn.ComplexBatchNorm2d(4, layout="halves", activation=activation(), inplace=inplace)
        return nn.Sequential(nn.Conv2d(8, 8, 1), norm)

    model = nn.Sequential(*(block() for _ in range(5)), nn.Conv2d(8, 8, 1)).to(device)
    x = torch.randn(4, 8, 32, 32, device=device)
    activations, rest = divmod(sum(saved_storages(model, x).values()), x.nbytes)
    assert activations == 1 + 5 * per_block  # and the model's own input
    assert rest < x.nbytes / 20


@pytest.mark.parametrize("learns_bias", [False, True])
def test_frozen_layer_saves_neither_input_nor_live_buffers(learns_bias, device):
    norm = cn.ComplexBatchNorm(4, use_global_stats=True, device=device).requires_grad_(False)
    norm.bias.requires_grad_(learns_bias)
    x = oracle.sample((4, 4, 16), device).requires_grad_()
    saved = saved_storages(norm, x)
    assert saved
    assert not {tensor.data_ptr() for tensor in (x, *norm.buffers())} & set(saved)


@pytest.mark.parametrize(
    "convert", [cn.convert, cn.convert_sync_batchnorm, cn.revert_sync_batchnorm]
)
@pytest.mark.usefixtures("no_collector")
def test_converted_model_dies_with_its_last_reference(convert):
    model = weakref.ref(convert(nn.Sequential(nn.Sequential(cn.ComplexBatchNorm(3)))))
    assert model() is None


def test_running_out_of_memory_is_reported_in_torchs_words():
    result = run_python("""
        import os, pathlib, resource, torch, complexnorm as cn
        norm, row = cn.ComplexBatchNorm(2), torch.randn(1, 2, 64, dtype=torch.complex64)
        norm(row)
        pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
        limit = pages * os.sysconf("SC_PAGE_SIZE") + 2**27
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            torch.ops.complexnorm.batch_norm(
                [row.expand(2**19, -1, -1)], *[None] * 6, 1e-5, True, 0, 0, 1  # 512 MiB of output
            )
        except RuntimeError as error:
            print(error)
    """)
    assert "DefaultCPUAllocator: can't allocate memory" in result.stdout


def test_a_step_fits_the_stack_of_a_small_thread():
    """musl gives a thread 128 KiB. Columns order keeps the largest tables there."""
    run_python("""
        import itertools, threading
        from concurrent.futures import ThreadPoolExecutor
        import torch
        import complexnorm as cn

        def step(dtype, shape):
            norm = cn.ComplexBatchNorm(shape[1], layout="last", activation=torch.nn.PReLU())
            x = torch.randn(*shape, 2).to(dtype).requires_grad_()
            norm(x).backward(x.detach())

        torch.set_num_threads(1)
        threading.stack_size(128 * 1024)
        dtypes = torch.float64, torch.float32, torch.bfloat16
        with ThreadPoolExecutor(1) as thread:
            for case in itertools.product(dtypes, [(300, 700), (4, 70, 100)]):
                thread.submit(step, *case).result()
    """)
