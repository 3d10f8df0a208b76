"""Calls as people write them: two arguments, complex parameters, and any activation."""

from functools import partial

import pytest
import torch
from torch import nn

import complexnorm as cn
from complexnorm import ops
from tests.support import mod_relu, oracle
from tests.support.forms import FORMS, as_leaf, layout_of, map_parts, to_complex, to_form

Z = oracle.sample((5, 4, 4))
LAYERS = [
    cn.ComplexBatchNorm1d,
    cn.SyncComplexBatchNorm,
    partial(cn.ComplexGroupNorm, 2),
    partial(cn.ComplexInstanceNorm1d, affine=True),
    cn.ComplexLayerNorm,
    cn.ComplexRMSNorm,
    partial(cn.ModReLU, init=-0.5),
]


@pytest.mark.parametrize("build", LAYERS)
def test_two_arguments_are_a_pair(build):
    layer, pair = build(4).eval(), to_form(Z, "pair")
    torch.testing.assert_close(layer(*pair), layer(pair), rtol=0, atol=0)
    plain = cn.for_inference(layer)
    for found in (plain(*pair), plain(pair[0], imag=pair[1])):
        torch.testing.assert_close(found, layer(pair))


@pytest.mark.parametrize("build", LAYERS)
def test_layers_refuse_complex_state(build):
    layer = build(4)
    name, value = next(layer.named_parameters())
    before = value.clone()
    with pytest.raises(RuntimeError, match=f"{name} is complex in the checkpoint"):
        layer.load_state_dict({**layer.state_dict(), name: 2j + before}, strict=False)
    assert torch.equal(value, before)


@pytest.mark.parametrize(
    ("function", "axis", "names"),
    [
        (partial(ops.complex_batch_norm, Z, None, None, training=True), 1, ("weight", "bias")),
        (partial(ops.complex_group_norm, Z, 2), 1, ("weight", "bias")),
        (partial(ops.complex_layer_norm, Z, 4), 2, ("weight", "bias")),
        (partial(ops.complex_rms_norm, Z, 4), 2, ("weight",)),
    ],
)
def test_complex_parameters_multiply_and_add_as_complex_numbers(function, axis, names, backend):
    given = {name: as_leaf(oracle.sample((4,), seed=k)) for k, name in enumerate(names)}
    shaped = {name: t.reshape(4, *[1] * (2 - axis)) for name, t in given.items()}
    found = function(**given)
    expected = function().to(torch.complex128) * shaped["weight"] + shaped.get("bias", 0)
    oracle.assert_close(found, expected)
    ours, truth = (
        torch.autograd.grad(oracle.inner(y, Z), list(given.values())) for y in (found, expected)
    )
    oracle.assert_close(torch.cat(ours), torch.cat(truth))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("kind", [nn.GELU, nn.Tanh, partial(cn.ModReLU, 4, -0.5)])
def test_any_elementwise_activation(kind, inplace, form):
    activation, z = kind(), as_leaf(Z)
    norm = cn.ComplexBatchNorm(4, layout=layout_of(form), activation=activation, inplace=inplace)
    white = oracle.batch_norm(z, weight=norm.weight)
    if isinstance(activation, cn.ModReLU):
        expected = mod_relu.exact(white, activation.bias)
    else:
        expected = torch.complex(activation(white.real), activation(white.imag))
    y = norm(x := to_form(z, form))
    oracle.assert_close(to_complex(y, form), expected)
    assert (map_parts(torch.Tensor.data_ptr, y) == map_parts(torch.Tensor.data_ptr, x)) == inplace
    wanted = z, norm.weight, *activation.parameters()
    found, truth = (
        torch.autograd.grad(oracle.inner(t, Z.flip(0)), wanted)
        for t in (to_complex(y, form), expected)
    )
    for ours, exact in zip(found, truth, strict=True):
        oracle.assert_close(ours, exact, slack=4)
