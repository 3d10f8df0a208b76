"""The plain-PyTorch backend is lean, and asks of a device only what it has."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import complexnorm as cn
from benchmarks import backend, contenders
from benchmarks.cases import CASES
from complexnorm._backends.reference import algebra, layer
from complexnorm._core.call import WHITEN, Backward, Call, Form, Spec, State
from tests.support import oracle

pytestmark = pytest.mark.usefixtures("reference")


@pytest.fixture(params=["tiny", "small"])
def case(request):
    return CASES[request.param]


@pytest.fixture
def step(case):
    return contenders.ours(case).step(case.sample("cpu"), case.sample("cpu"))


def test_step_saves_little_more_than_its_input(case, step):
    assert case.nbytes <= backend.saved_bytes(step) <= 1.05 * case.nbytes


def test_step_takes_few_operations_and_no_matrix_product(step):
    names = [op.overloadpacket.__name__ for op in backend.operations(step)]
    assert "lerp" in names  # the running update is counted
    assert len(names) <= 130
    assert not {"bmm", "mm", "matmul"} & set(names)


class Float64Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.tensors += [t for t in tree_leaves(result) if getattr(t, "dtype", 0) == torch.float64]
        return result


def test_backward_of_float32_needs_no_float64():
    x = oracle.sample((4, 3, 20)).requires_grad_()
    y = cn.ComplexBatchNorm(3)(x)
    with Float64Log() as log:
        y.backward(torch.ones_like(y))
    assert not log.tensors


@pytest.mark.parametrize("batch_statistics", [True, False])
def test_device_without_float64_never_gets_any(batch_statistics, monkeypatch):
    monkeypatch.setattr(algebra, "has_float64", lambda device: False)
    with FakeTensorMode(), torch.device("meta"), torch.no_grad(), Float64Log() as log:
        x, matrix, vector = (torch.empty(4, 3, 20),) * 2, torch.empty(3, 2, 2), torch.empty(3, 2)
        spec = Spec(1e-5, WHITEN, batch_statistics=batch_statistics)
        call = Call(x, Form(0, 1), spec, State((matrix,), (vector,), (vector,), (matrix,)))
        (output, statistics), _ = layer.forward(call)
        gradients = layer.backward(Backward(call, statistics, x, [True, True, True, False]))
    assert {t.device.type for t in (*output, *gradients)} == {"meta"}
    assert {t.device.type for t in log.tensors} == {"cpu"}


@pytest.mark.parametrize("error", [None, TypeError, RuntimeError])
def test_torch_is_asked_whether_a_device_has_float64(error, monkeypatch):
    def ones(*args, **kwargs):
        if error:
            raise error("no float64")
        return torch.zeros(1)

    device = torch.device("xpu")
    monkeypatch.setattr(algebra, "_answers", {})
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: device)
    monkeypatch.setattr(torch, "ones", ones)
    assert algebra.has_float64(device) == (error is None)
