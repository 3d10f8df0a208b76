"""Inputs and training steps in each format that has kernels of its own."""

import itertools

import pytest
import torch

from complexnorm import ops
from tests.support import oracle
from tests.support.forms import as_leaf, layout_of, map_parts, parts_of, to_form

# Interleaved and split storage of each dtype.
FORMATS = list(
    itertools.product(
        ("last", "pair"), (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    )
)
every_format = pytest.mark.parametrize(
    ("form", "dtype"), FORMATS, ids=lambda value: str(value).removeprefix("torch.")
)


def sample(shape, device, form, dtype, seed=0):
    return to_form(oracle.sample(shape, device, seed=seed), form, dtype)


def prepare_step(
    shape, device, form="complex", dtype=torch.float32, learns=True, inplace=False, **options
):
    """Return functions for a forward and for its backward, which allocate only their results."""
    x, g = (sample(shape, device, form, dtype, seed) for seed in (0, 1))
    x = as_leaf(x)
    state = oracle.random_state(shape[1], device)
    learned = [state[name].requires_grad_() for name in ("weight", "bias") if learns]

    def forward():
        given = map_parts(torch.clone, x) if inplace else x
        return parts_of(
            ops.complex_batch_norm(
                given, **state, layout=layout_of(form), inplace=inplace, **options
            )
        )

    def backward(y):
        return torch.autograd.grad(y, (*parts_of(x), *learned), parts_of(g))

    return forward, backward
