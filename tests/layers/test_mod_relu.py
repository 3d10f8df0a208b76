"""ModReLU as a layer: its arguments, its state, and torch's tools."""

import copy
import math

import pytest
import torch
from torch import nn

import complexnorm as cn
from benchmarks.allocations import alive_after
from tests.support import mod_relu, oracle, watchers
from tests.support.forms import FORMS, as_leaf, layout_of, parts_of, to_complex, to_form

Z = oracle.sample((4, 3, 5))


def layer(**options):
    module = cn.ModReLU(3, **options)
    module.bias.data = mod_relu.biases(3, dtype=module.bias.dtype)
    return module


def test_the_bias_is_its_only_state_and_stays_real():
    module = cn.ModReLU(3, -0.5).to(torch.complex128)
    expected = {"bias": torch.full((3,), -0.5, dtype=torch.float64)}
    torch.testing.assert_close(module.state_dict(), expected)
    with pytest.raises(RuntimeError, match="bias is complex in the checkpoint"):
        module.load_state_dict({"bias": Z[0, :, 0]}, strict=False)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cn.ModReLU(0), ValueError, "num_features"),
        (lambda: cn.ModReLU(init=1j), TypeError, "init"),
        (lambda: cn.ModReLU(init=math.inf), ValueError, "init"),
        (lambda: cn.ModReLU(layout="first"), ValueError, "layout"),
        (lambda: cn.ModReLU(4)(Z), ValueError, "bias must have shape"),
        (lambda: cn.ModReLU()(Z.real), ValueError, "layout"),
        (lambda: cn.ops.mod_relu(Z, 0.5), TypeError, "bias"),
        (lambda: cn.ops.mod_relu(Z, Z[0, :, 0]), TypeError, "bias must be a real"),
        (lambda: cn.ops.mod_relu(Z, torch.ones(3, device="meta")), ValueError, "bias must be on"),
    ],
)
def test_bad_argument_is_named(call, error, message, backend):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("shape", [(), (7,), (0, 3), (2, 3, 1, 2, 1, 3)], ids=str)
def test_one_bias_takes_any_number_of_axes(shape, backend):
    z = oracle.sample(shape)
    oracle.assert_close(cn.ModReLU(init=-0.5)(z), (z.abs() - 0.5).relu() * z.sgn())


@pytest.mark.parametrize("form", FORMS)
def test_first_and_second_derivatives(form, backend):
    def function(bias, *parts):
        return cn.ops.mod_relu(parts if form == "pair" else parts[0], bias, layout=layout_of(form))

    x = as_leaf(to_form(Z[:2, :, :2], form, torch.float64))
    arguments = as_leaf(mod_relu.biases(3, dtype=torch.float64)), *parts_of(x)
    assert torch.autograd.gradcheck(
        function, arguments, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, arguments, fast_mode=True)


def test_vmap():
    oracle.assert_close(torch.func.vmap(layer())(Z[:, None])[:, 0], layer()(Z))


def test_it_keeps_only_its_input():
    z = oracle.sample((4, 3, 4096)).requires_grad_()
    assert alive_after(lambda z: layer()(z).real.sum(), z) < 0.01 * z.nbytes


@pytest.mark.parametrize("name", watchers.WATCHERS)
def test_watchers_see_honest_operations(name):
    watchers.assert_as_in_eager_mode(watchers.WATCHERS[name], layer(), Z)


@pytest.mark.parametrize(
    ("form", "compiler"),
    [
        *((form, "aot_eager") for form in FORMS),
        pytest.param("halves", "inductor", marks=pytest.mark.integration),
    ],
)
def test_compiles_to_one_graph(form, compiler):
    def compiled(model, x):
        return torch.compile(model, backend=compiler, fullgraph=True)(x)

    torch.compiler.reset()
    watchers.assert_as_in_eager_mode(compiled, layer(layout=layout_of(form)), to_form(Z, form))


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_torch_operations(strict):
    program = torch.export.export(layer(), (Z,), strict=strict)
    assert "complexnorm." not in str([node.target for node in program.graph.nodes])
    oracle.assert_close(program.module()(Z), mod_relu.exact(Z, layer().bias))


def test_fx_traces_it():
    oracle.assert_close(torch.fx.symbolic_trace(nn.Sequential(layer()))(Z), layer()(Z))


@watchers.needs_torchscript
@pytest.mark.parametrize("form", ["complex", "last", "halves"])
@pytest.mark.parametrize("count", [1, 3])
def test_for_inference_makes_it_scriptable(count, form):
    options = {"layout": layout_of(form)}
    norm = cn.ComplexBatchNorm(3, activation=cn.ModReLU(count, -0.3), **options)
    model = nn.Sequential(cn.ModReLU(count, -0.5, **options), oracle.randomize(norm)).eval()
    plain, x = cn.for_inference(model), to_form(Z, form)
    for each in (plain, torch.jit.script(copy.deepcopy(plain)), torch.fx.symbolic_trace(plain)):
        oracle.assert_close(to_complex(each(x), form), to_complex(model(x), form), slack=4)
