"""Group, instance, layer and RMS norm give eager mode's results on every route."""

import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.support import oracle
from tests.support.forms import FORMS, to_complex
from tests.support.per_sample_layers import LAYERS, build, every_per_sample_layer, exact, sample
from tests.support.watchers import assert_as_in_eager_mode, needs_torchscript

from .test_watchers import every_watcher

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"
)


def assert_trains_as_defined(model, layer, name, z):
    """`model` is a function of the layer's parameters, or a module with its own copies."""
    owner = model if isinstance(model, nn.Module) else layer
    y, expected = model(z.requires_grad_()), exact(name, layer, z)
    oracle.assert_close(y, expected)
    g = oracle.sample(z.shape, z.device, seed=1)
    found = torch.autograd.grad(y, (z, *owner.parameters(recurse=False)), g)
    truth = torch.autograd.grad(expected, (z, *layer.parameters(recurse=False)), g.cpu())
    for ours, value in zip(found, truth, strict=True):
        oracle.assert_close(ours, value, slack=4)


@every_watcher
@pytest.mark.parametrize(
    ("name", "form"), [("split group", "halves"), ("layer", "complex"), ("rms", "pair")]
)
def test_watcher_changes_nothing(name, form, watcher, device):
    layer = build(name, form, device=device)
    assert_as_in_eager_mode(watcher, layer, sample(name, form, device=device)[1])


@pytest.mark.parametrize(
    "backend", ["kernels", pytest.param("reference", marks=pytest.mark.integration)], indirect=True
)
def test_one_compiled_graph_serves_every_layer_and_batch_size(device, backend):
    torch.compiler.reset()
    layers = {name: build(name, device=device) for name in LAYERS}
    step = torch.compile(
        lambda z: [layer(z) for layer in layers.values()], backend="aot_eager", fullgraph=True
    )
    for batch in (2, 7):
        z, _ = sample("group", batch=batch, device=device)
        torch._dynamo.mark_dynamic(z.requires_grad_(), 0)
        with torch.compiler.set_stance("default" if batch == 2 else "fail_on_recompile"):
            for index, (name, layer) in enumerate(layers.items()):
                assert_trains_as_defined(lambda z, k=index: step(z)[k], layer, name, z)


@pytest.mark.integration
def test_inductor_compiles_all_of_them_around_the_kernels(device):
    torch.compiler.reset()
    model = nn.Sequential(*(build(name, "last", device=device) for name in LAYERS))
    compiled = lambda model, x: torch.compile(model, fullgraph=True)(x)  # noqa: E731
    assert_as_in_eager_mode(compiled, model, sample("group", "last", device=device)[1])


@every_per_sample_layer
def test_per_sample_gradients_by_vmap(name):
    layer, (z, _) = build(name), sample(name, batch=3)
    parameters = dict(layer.named_parameters())

    def loss(parameters, entry):
        return torch.func.functional_call(layer, parameters, entry[None]).real.sin().sum()

    found = torch.func.vmap(torch.func.grad(loss, (0, 1)), (None, 0))(parameters, z)
    entry = z[1].clone().requires_grad_()
    expected = torch.autograd.grad(loss(parameters, entry), (*parameters.values(), entry))
    for ours, value in zip((*found[0].values(), found[1]), expected, strict=True):
        oracle.assert_close(ours[1], value, slack=4)


@pytest.mark.parametrize("name", ["group", "circular layer", "rms"])
def test_forward_ad_second_derivatives_and_batched_gradients(name, backend):
    layer, x = build(name, "last").double(), sample(name, "last")[1].double().requires_grad_()
    assert torch.autograd.gradcheck(
        layer, x, fast_mode=True, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(layer, x, fast_mode=True)


@every_per_sample_layer
@pytest.mark.parametrize("form", FORMS)
def test_for_inference_has_nothing_of_ours_and_fx_traces_through_it(name, form):
    layer, (z, x) = build(name, form), sample(name, form)
    plain = cn.for_inference(nn.Sequential(layer))
    assert not any(isinstance(module, cn.ComplexNorm) for module in plain.modules())
    for model in (plain,) if form == "pair" else (plain, torch.fx.symbolic_trace(plain)):
        oracle.assert_close(to_complex(model(x), form, LAYERS[name][1].dim), exact(name, layer, z))


@needs_torchscript
@every_per_sample_layer
def test_for_inference_can_be_scripted(name):
    layer, (_, x) = build(name, "halves"), sample(name, "halves")
    oracle.assert_close(torch.jit.script(cn.for_inference(nn.Sequential(layer)))(x), layer(x))
