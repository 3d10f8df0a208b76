"""The kernels use other libraries' state where it lies, with the results of the native shapes."""

import pytest
import torch

from complexnorm._core.call import WHITEN, Form, Spec, State, Update
from complexnorm._core.packing import Packing, Packings
from complexnorm._dispatch.normalize import normalize
from tests.support import oracle

# From a native vector (C, 2) and a symmetric matrix (C, 2, 2), written without packing.py.
VECTORS = {
    Packing.TRANSPOSED: lambda v: (v.t(),),
    Packing.SEPARATE: lambda v: (v[:, 0], v[:, 1]),
    Packing.HALVES: lambda v: (torch.cat([v[:, 0], v[:, 1]]),),
    Packing.COMPLEX: lambda v: (torch.complex(v[:, 0], v[:, 1]),),
}
MATRICES = {
    Packing.TRANSPOSED: lambda m: (m.permute(1, 2, 0),),
    Packing.SEPARATE: lambda m: (m[:, 0, 0], m[:, 0, 1], m[:, 1, 1]),
    Packing.COLUMNS: lambda m: (torch.stack([m[:, 0, 0], m[:, 1, 1], m[:, 0, 1]], 1),),
}


@pytest.mark.parametrize("gaps", [False, True], ids=["dense", "last tensor with gaps"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("matrices", MATRICES)
@pytest.mark.parametrize("vectors", VECTORS)
def test_values_gradients_and_updates(vectors, matrices, training, gaps, device, backend):
    state = oracle.random_state(5, device, torch.float64)
    x, g = (oracle.sample((4, 5, 3), device, torch.complex128, seed) for seed in (0, 1))
    as_vector, as_matrix = VECTORS[vectors], MATRICES[matrices]
    root, bias = state["weight"].requires_grad_(), state["bias"].requires_grad_()
    weight = root + root.mT
    exact = oracle.batch_norm(x, **{**state, "weight": weight}, training=training)

    def stored(tensors):
        *others, last = (tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)
        return *others, torch.stack([last, -last], -1)[..., 0] if gaps else last

    spec = Spec(
        1e-5,
        WHITEN,
        batch_statistics=training,
        update=Update(0.25) if training else None,
        packings=Packings(matrices, vectors, vectors, matrices),
    )
    packed = State(
        weight=stored(as_matrix(weight)),
        bias=stored(as_vector(bias)),
        running_mean=stored(as_vector(state["running_mean"])),
        running_cov=stored(as_matrix(state["running_cov"])),
    )
    results = [
        (y, *torch.autograd.grad(y, (root, bias), g, retain_graph=True))
        for y in (normalize(x, Form(0, 1), spec, packed), exact)
    ]
    for found, expected in zip(*results, strict=True):
        oracle.assert_close(found, expected, torch.float64)

    mean, cov = oracle.moments(x, correction=1)
    share = 0.25 * training
    expected = (
        *as_vector(state["running_mean"].lerp(mean, share)),
        *as_matrix(state["running_cov"].lerp(cov, share)),
    )
    torch.testing.assert_close(packed.running_mean + packed.running_cov, expected)
