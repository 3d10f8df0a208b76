"""Calls that pass torch's dispatcher by keep what it would have given."""

import pytest
import torch

import complexnorm as cn
from tests.support import oracle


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
