"""Whatever watches torch's operations gets the values, gradients and statistics of eager mode."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import complexnorm as cn
from tests.kernels.test_memory import saved_storages
from tests.support import oracle
from tests.support.forms import to_form
from tests.support.watchers import (
    JIT_TRACE,
    WATCHERS,
    Block,
    LoggingDispatchMode,
    LoggingFunctionMode,
    Tagged,
    assert_as_in_eager_mode,
    needs_torchscript,
    training_results,
)

# The form of the input, and the layer's options.
OPTIONS = {
    "default": ("complex", lambda: {}),
    "pair": ("pair", lambda: {"activation": nn.ReLU()}),
    "halves": ("halves", lambda: {"layout": "halves", "activation": nn.PReLU(3)}),
    "last": ("last", lambda: {"layout": "last", "whiten": False, "momentum": None}),
    "in place": ("halves", lambda: {"layout": "halves", "activation": nn.PReLU(), "inplace": True}),
    "pair in place": ("pair", lambda: {"inplace": True}),
    "frozen": ("complex", lambda: {"use_global_stats": True}),
    "stateless": ("complex", lambda: {"affine": False, "track_running_stats": False}),
}
every_watcher = pytest.mark.parametrize(
    "watcher",
    [
        *(pytest.param(watcher, id=name) for name, watcher in WATCHERS.items()),
        pytest.param(JIT_TRACE, id="jit.trace", marks=needs_torchscript),
    ],
)


def layer_and_input(option, device):
    form, options = OPTIONS[option]
    layer = oracle.randomize(cn.ComplexBatchNorm(3, device=device, **options()))
    return layer, to_form(oracle.sample((4, 3, 5), device), form)


@every_watcher
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_of_the_layer(option, watcher, device, backend):
    assert_as_in_eager_mode(watcher, *layer_and_input(option, device))


@pytest.mark.parametrize("mode", [LoggingDispatchMode, LoggingFunctionMode])
@pytest.mark.parametrize("option", OPTIONS)
def test_a_watched_call_gives_the_bits_of_an_unwatched_one(option, mode, device):
    unwatched = training_results(lambda model, x: model(x), *layer_and_input(option, device))
    with mode():
        watched = training_results(lambda model, x: model(x), *layer_and_input(option, device))
    torch.testing.assert_close(watched, unwatched, rtol=0, atol=0)


@pytest.mark.parametrize("option", OPTIONS)
def test_a_mode_sees_one_op_each_way_and_one_for_the_update(option, device):
    layer, x = layer_and_input(option, device)
    with LoggingDispatchMode() as log:
        training_results(lambda model, x: model(x), layer, x)
    ours = [op.name() for op in log.ops if op.namespace == "complexnorm"]
    update = [] if option in ("frozen", "stateless") else ["_update"]
    expected = 2 * ["_normalize", *update] + 2 * ["_backward"]
    assert ours == [f"complexnorm::{name}" for name in expected]


@pytest.mark.parametrize("watcher", ["dispatch mode", "function mode", "subclass"])
def test_in_place_layer_saves_only_its_output(watcher, device):
    layer, x = layer_and_input("in place", device)
    x, outputs = x.repeat(1, 1, 100), []
    saved = saved_storages(lambda x: outputs.append(WATCHERS[watcher](layer, x)), x)
    large = [address for address, size in saved.items() if size >= x.nbytes]
    assert large == [outputs[0].data_ptr()] == [x.data_ptr()]
    assert isinstance(outputs[0], Tagged) == (watcher == "subclass")


@pytest.mark.parametrize("invertible", [True, False])
@pytest.mark.filterwarnings("ignore:complexnorm.*keeps a copy")
def test_replay_that_would_overwrite_a_pair_again_raises(invertible, device):
    layer, x = layer_and_input("pair in place", device)
    layer.weight.data[0] *= invertible
    y = checkpoint(layer, tuple(2 * part.requires_grad_() for part in x), use_reentrant=False)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (y[0] ** 3 + y[1].sin()).sum().backward()


@pytest.mark.parametrize("option", ["default", "halves"])
def test_allow_mutation_on_saved_tensors(option, device):
    layer, x = layer_and_input(option, device)
    expected = training_results(lambda model, x: model(x), layer, x)
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        found = training_results(lambda model, x: model(x), layer, x)
    torch.testing.assert_close(found, expected)


@pytest.mark.integration
@pytest.mark.parametrize("hooks", [False, True])
@pytest.mark.parametrize("option", ["halves", "in place"])
def test_compiled_autograd(option, hooks, device):
    torch.compiler.reset()
    layer, x = layer_and_input(option, device)
    model = Block(layer)
    (expected,) = torch.autograd.grad(model(x.requires_grad_()).pow(3).sum(), x)
    with torch.autograd.graph.save_on_cpu() if hooks else torch.enable_grad():
        loss = model(x).pow(3).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    torch.testing.assert_close(x.grad, expected)
