"""Ordinary calls take the direct route, and it keeps what torch's dispatcher would have given."""

import contextlib

import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.drop_ins import originals
from tests.support import oracle
from tests.support.forms import FORMS, as_leaf, layout_of, parts_of, to_form


@contextlib.contextmanager
def profiled_names():
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names += [event.name for event in profile.events()]


def ours(names):
    return [name for name in names if name.startswith("complexnorm::")]


@pytest.mark.parametrize("default_device", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_step_is_two_entries_in_the_profiler_and_no_op(form, default_device, device):
    norm = cn.ComplexBatchNorm(3, layout=layout_of(form), activation=nn.PReLU(), device=device)
    x = as_leaf(to_form(oracle.sample((4, 3, 5), device), form))
    with device if default_device else contextlib.nullcontext(), profiled_names() as names:
        y = parts_of(norm(x))
        torch.autograd.backward(y, y)
    assert ours(names) == ["complexnorm::forward", "complexnorm::backward"]


@originals.every_library
def test_a_drop_in_reads_and_writes_its_state_where_it_lies(name):
    layer, z = originals.drop_in(name, track_running_stats=True), originals.sample()
    calls = []
    layer.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
    originals.call(layer, name, z)
    with profiled_names() as names:
        y = layer(*calls[0])
        y = parts_of(y) if isinstance(y, tuple | torch.Tensor) else (y.real, y.imag)
        torch.autograd.grad(y, list(layer.parameters()), y)
    assert ours(names) == ["complexnorm::forward", "complexnorm::backward"]
    assert all("empty" in name for name in names if name.startswith("aten::"))


def negated_lazily(x):
    view = torch.complex(torch.zeros_like(x), -x).conj().imag
    assert view.is_neg()
    return view


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["weight", "bias", "running_mean", "running_cov"])
def test_lazily_negated_state_is_read_and_written_by_its_values(name, training, device):
    x, state = oracle.sample((4, 3, 5), device), oracle.random_state(3, device)
    lazy = {**oracle.random_state(3, device), name: negated_lazily(state[name])}
    found, expected = (cn.ops.complex_batch_norm(x, **s, training=training) for s in (lazy, state))
    torch.testing.assert_close((found, lazy), (expected, state))


def test_lazy_clone_is_not_overwritten_through_its_twin(device):
    x = oracle.sample((4, 3, 5), device)
    with torch.no_grad():
        cn.ComplexBatchNorm(3, inplace=True, device=device)(torch._lazy_clone(x))
    assert torch.equal(x, oracle.sample((4, 3, 5), device))


def test_changing_a_saved_input_or_weight_before_backward_raises(device):
    norm = cn.ComplexBatchNorm(3, device=device)
    for changed in (lambda x: x, lambda x: norm.weight):
        x = oracle.sample((4, 3), device)
        y = norm(x)
        changed(x).detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.abs().sum().backward()
