"""No tensor that lacks its memory reaches a kernel. A view of one still has an address."""

import pytest
import torch
import torch.nn.functional as F

import complexnorm as cn
from tests.support.watchers import LoggingDispatchMode

LAYERS = {
    "batch": lambda **o: cn.ComplexBatchNorm(4, **o),
    "group": lambda **o: cn.ComplexGroupNorm(2, 4, **o),
    "instance": lambda **o: cn.ComplexInstanceNorm(4, affine=True, **o),
    "layer": lambda **o: cn.ComplexLayerNorm(3, **o),
    "rms": lambda **o: cn.ComplexRMSNorm(3, **o),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def freed_view(like):
    view = like.new_zeros(2, *like.shape)[1]
    view.untyped_storage().resize_(0)
    return view


@every_layer
@pytest.mark.parametrize("freed", ["input", "weight"])
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, LoggingDispatchMode])
def test_view_into_freed_storage_is_refused(name, freed, context, device):
    layer, x = LAYERS[name](device=device), torch.randn(5, 4, 3, dtype=torch.cfloat, device=device)
    if freed == "input":
        x = freed_view(x)
    else:
        layer.weight.data = freed_view(layer.weight)
    with context(), pytest.raises(ValueError, match=f"{freed} to have memory"):
        layer(x)


@pytest.mark.parametrize("bytes_left", [0, 100])
def test_public_op_refuses_a_storage_that_is_too_small(bytes_left, device):
    x = torch.randn(5, 4, 3, dtype=torch.cfloat, device=device)[1:]
    x.untyped_storage().resize_(bytes_left)
    with pytest.raises((ValueError, RuntimeError), match="input to have memory"):
        torch.ops.complexnorm.batch_norm([x], *[None] * 6, 1e-5, True, 0, 0, 1)


@every_layer
@pytest.mark.parametrize("joined", [False, True])
def test_gradient_without_memory_counts_as_zeros(name, joined, device, backend):
    """The derivative of `sgn` is such a tensor. After `cat` it also has an offset."""
    layer = LAYERS[name](layout="last", device=device)
    x = torch.randn(5, 4, 3, 2, device=device, requires_grad=True)

    def penalise():
        y = torch.cat([x, layer(x)], 1) if joined else layer(x)
        (gradient,) = torch.autograd.grad(F.l1_loss(y, torch.zeros_like(y)), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), layer.weight)

    def give_the_gradient_memory(module, arguments, y):
        y.register_hook(lambda gradient: torch.empty_like(gradient).copy_(gradient))

    found = penalise()
    layer.register_forward_hook(give_the_gradient_memory)
    torch.testing.assert_close(found, penalise())
    assert not torch.autograd.grad(layer(x).sgn().sum(), x)[0].any()


@every_layer
@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0, 3)])
def test_second_derivative_of_an_empty_complex_batch(name, shape, device, backend):
    layer = LAYERS[name](device=device)
    z = torch.randn(shape, dtype=torch.cfloat, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(layer(z).abs().sum(), z, create_graph=True)
    gradient.abs().sum().backward()
    assert z.grad.shape == shape
    assert not layer.weight.grad.any()


@every_layer
@pytest.mark.parametrize("bytes_left", [0, 40])
@pytest.mark.parametrize("create_graph", [False, True])
def test_input_that_is_freed_before_backward_is_refused(name, bytes_left, create_graph, backend):
    layer, (re, im) = LAYERS[name](), torch.randn(2, 5, 4, 3)
    y, _ = layer((re, im))
    im.untyped_storage().resize_(bytes_left)
    with pytest.raises(ValueError, match="to have memory"):
        torch.autograd.grad(y.sum(), layer.weight, create_graph=create_graph)


@pytest.mark.parametrize("layer", [LAYERS["batch"](inplace=True), LAYERS["layer"]()], ids=str)
def test_freed_input_is_refused_before_it_would_be_copied(layer, backend):
    x = torch.zeros(2, 3, 4, 5, dtype=torch.cfloat)[1].transpose(0, 2)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="input to have memory"):
        layer(x)
