"""An activation that the kernels cannot stand in for is called."""

import copy

import accelerate
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import complexnorm as cn
from tests.drop_ins import originals
from tests.support import oracle
from tests.support.forms import FORMS, as_leaf, layout_of, map_parts, parts_of, to_complex, to_form


def on_parts(function, z):
    return torch.view_as_complex(function(torch.view_as_real(z)))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("channel_dim", [1, -1])
@pytest.mark.parametrize("form", FORMS)
def test_hooks_run_once_and_what_they_return_counts(form, channel_dim, inplace, device):
    options = {"layout": layout_of(form), "channel_dim": channel_dim, "inplace": inplace}
    norm = cn.ComplexBatchNorm(3, activation=nn.PReLU(3), device=device, **options)
    norm.activation.weight.data = torch.tensor([0.1, 0.5, -2.0], device=device)
    calls = []
    oracle.randomize(norm).activation.register_forward_hook(
        lambda _, x, y: calls.append(1) or 3 * y
    )
    z, g = (oracle.sample((4, 3, 5), device, seed=seed).movedim(1, channel_dim) for seed in (0, 1))
    exact = 3 * oracle.layer_output(norm, z)
    x = to_form(z, form, channel_dim=channel_dim)
    y = norm(x)
    assert calls == [1]
    assert (parts_of(y)[0] is parts_of(x)[0]) == inplace
    assert parts_of(y)[0].stride() == parts_of(x)[0].stride()
    found = to_complex(y, form, channel_dim)
    oracle.assert_close(found, exact)
    gradients = (torch.autograd.grad(out, norm.parameters(), g.to(out)) for out in (found, exact))
    for ours, truth in zip(*gradients, strict=True):
        oracle.assert_close(ours, truth)


@pytest.mark.parametrize(
    "register",
    [
        lambda module, hook: module.register_forward_pre_hook(hook),
        lambda module, hook: module.register_full_backward_hook(hook),
        lambda module, hook: module.register_full_backward_pre_hook(hook),
        lambda module, hook: nn.modules.module.register_module_forward_hook(hook),
    ],
)
def test_every_kind_of_hook_runs(register):
    norm, seen = cn.ComplexBatchNorm(3, activation=nn.ReLU(inplace=False)), []
    with register(norm.activation, lambda module, *_: seen.append(module)):
        norm(as_leaf(oracle.sample((4, 3)))).abs().sum().backward()
    assert seen.count(norm.activation) == 1


def test_replaced_activation_is_called(device):
    norm, z = cn.ComplexBatchNorm(3, device=device), oracle.sample((4, 3), device)
    expected = on_parts(nn.GELU(), oracle.layer_output(norm, z))
    norm.activation = nn.GELU()
    oracle.assert_close(norm(z), expected)


def test_hooked_prelu_takes_16_bit_input_as_the_fused_one_does():
    norm = cn.ComplexBatchNorm(3, activation=nn.PReLU())
    x = to_form(oracle.sample((8, 3)), "pair", torch.bfloat16)
    expected = to_complex(norm(x), "pair")
    norm.activation.register_forward_hook(lambda *_: None)
    assert norm(x)[0].dtype == torch.bfloat16
    oracle.assert_close(
        to_complex(norm(map_parts(torch.clone, x)), "pair"), expected, torch.bfloat16
    )


def test_pruned_slope_trains_and_stays_pruned():
    norm = cn.ComplexBatchNorm(3, activation=nn.PReLU(3))
    prune.custom_from_mask(norm.activation, "weight", torch.tensor([1, 0, 1]))
    optimizer = torch.optim.SGD(norm.parameters(), 0.01)
    for seed in range(2):
        y = norm(oracle.sample((8, 3), seed=seed))
        y.real.sum().backward()
        optimizer.step()
    assert y[:, 1].real.min() == 0
    assert norm.activation.weight_orig.ne(0.25).tolist() == [True, False, True]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("offload_buffers", [False, True])
def test_accelerates_cpu_offload(offload_buffers, training):
    model = nn.Sequential(
        oracle.randomize(cn.ComplexBatchNorm2d(3, activation=nn.PReLU(3))),
        cn.convert(originals.randomize(originals.original("asteroid")), strict=True),
        originals.drop_in("torchcvnn"),
    )
    model(z := originals.sample())
    offloaded = accelerate.cpu_offload(
        copy.deepcopy(model.train(training)), torch.device("cpu"), offload_buffers
    )
    assert offloaded[0].activation.weight.is_meta
    assert offloaded[1].re_module.weight.is_meta
    torch.testing.assert_close(offloaded(z), model(z))
