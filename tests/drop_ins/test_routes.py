"""Drop-ins reach the fast path, and give the same results on the ops and under watchers."""

import torch

from tests.dispatch.test_fast_path import assert_same_without_the_fast_path, ops_run, ours
from tests.dispatch.test_watchers import every_watcher
from tests.support.every_layer import OnComplex
from tests.support.forms import parts_of
from tests.support.watchers import LoggingDispatchMode, assert_as_in_eager_mode

from . import originals


@originals.every_library
def test_a_drop_in_reads_and_writes_its_state_where_it_lies(name):
    layer, z = originals.drop_in(name, track_running_stats=True), originals.sample()
    calls = []
    layer.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
    originals.call(layer, name, z)
    with ops_run() as names:
        y = layer(*calls[0])
        y = parts_of(y) if isinstance(y, tuple | torch.Tensor) else (y.real, y.imag)
        torch.autograd.grad(y, list(layer.parameters()), y)
    assert ours(names) == ["complexnorm::forward", "complexnorm::backward"]
    assert all("empty" in name for name in names if name.startswith("aten::"))


@originals.every_layout
def test_the_ops_give_the_same_bits_in_a_drop_in(name, monkeypatch):
    layer = originals.randomize(OnComplex(name))
    assert_same_without_the_fast_path(layer, originals.sample(), monkeypatch)


@every_watcher
@originals.every_layout
def test_each_way_to_store_state(name, watcher):
    assert_as_in_eager_mode(watcher, originals.randomize(OnComplex(name)), originals.sample())


@originals.every_layout
def test_watched_update_follows_the_librarys_conventions(name):
    """eps is large, so that it shows where a library stores it in the covariance."""
    watched, unwatched, z = OnComplex(name, eps=0.5), OnComplex(name, eps=0.5), originals.sample()
    with LoggingDispatchMode():
        watched(z)
    unwatched(z)
    torch.testing.assert_close(list(watched.buffers()), list(unwatched.buffers()), rtol=0, atol=0)


@originals.every_layout
def test_a_mode_that_watches_only_the_backward_sees_it(name):
    model, z = originals.randomize(OnComplex(name)), originals.sample().requires_grad_()
    y, inputs = model(z), (z, *model.parameters())
    expected = torch.autograd.grad(y, inputs, z.detach(), retain_graph=True)
    with LoggingDispatchMode() as log:
        found = torch.autograd.grad(y, inputs, z.detach())
    assert torch.ops.complexnorm._backward.default in log.ops
    torch.testing.assert_close(found, expected)
