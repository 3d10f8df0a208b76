"""The common calls reach the fast path, and it gives the bits of the ops."""

import contextlib
import copy
import itertools
import threading

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef

import complexnorm as cn
from complexnorm._backends import loader
from complexnorm._dispatch import normalize
from tests.support import oracle
from tests.support.forms import FORMS, as_leaf, channels_last, layout_of, parts_of, to_form
from tests.support.watchers import training_results

LAYERS = {
    "batch": lambda **o: cn.ComplexBatchNorm2d(4, **o),
    "cumulative": lambda **o: cn.ComplexBatchNorm(4, momentum=None, whiten=False, **o),
    "frozen": lambda **o: cn.ComplexBatchNorm(4, use_global_stats=True, affine=False, **o),
    "PReLU": lambda **o: cn.ComplexBatchNorm(4, activation=nn.PReLU(), circular=True, **o),
    "group": lambda **o: cn.ComplexGroupNorm(2, 4, activation=nn.LeakyReLU(), **o),
    "instance": lambda **o: cn.ComplexInstanceNorm2d(4, **o),
    "layer": lambda **o: cn.ComplexLayerNorm(6, **o),
    "rms": lambda **o: cn.ComplexRMSNorm(6, **o),
}
every_layer = pytest.mark.parametrize(("name", "form"), list(itertools.product(LAYERS, FORMS)))


@pytest.fixture(autouse=True)
def _fast_path(device):
    assert loader.load_fast_path(torch.empty(0, device=device).device) is not None


def layer_and_input(name, form, device, dtype=torch.float32):
    layer = LAYERS[name](layout=layout_of(form), device=device)
    for parameter in layer.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    has_wide_rows = form == "halves" and name in ("layer", "rms")
    z = oracle.sample((3, 2, 5, 12) if has_wide_rows else (3, 4, 5, 6), device)
    return layer, to_form(z, form, dtype)


@contextlib.contextmanager
def ops_run():
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names += [event.name for event in profile.events()]


def ours(names):
    return [name for name in names if name.startswith("complexnorm::")]


@every_layer
@pytest.mark.parametrize("training", [True, False])
def test_a_step_is_served_at_once_and_runs_no_op(name, form, training, device, monkeypatch):
    layer, x = layer_and_input(name, form, device)
    monkeypatch.delattr(normalize, "checked_call")
    with ops_run() as names:
        y = parts_of(layer.train(training)(as_leaf(x)))
        torch.autograd.backward(y, y)
    assert ours(names) == ["complexnorm::forward", "complexnorm::backward"]
    assert "complexnorm::autograd::Normalize" in y[0].grad_fn.name()


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("cpu"),
    ],
    ids=["no_grad", "inference mode", "autocast", "default device"],
)
def test_harmless_contexts_are_served_too(context, device, monkeypatch):
    layer, x = layer_and_input("batch", "complex", device)
    monkeypatch.delattr(normalize, "checked_call")
    with context(), ops_run() as names:
        layer(x)
    assert ours(names) == ["complexnorm::forward"]


def test_rows_that_python_has_to_flatten_are_served_afterwards(device):
    x = oracle.sample((6, 5, 3), device).transpose(0, 2)
    with ops_run() as names:
        cn.ComplexLayerNorm((5, 6), device=device)(x)
    assert ours(names) == ["complexnorm::forward"]


def assert_same_without_the_fast_path(layer, x, monkeypatch):
    def results():
        return training_results(lambda model, x: model(x), layer, x)

    expected = results()
    monkeypatch.setattr(loader, "fast_path", lambda *call: None)
    with ops_run() as names:
        found = results()
    assert "complexnorm::_forward" in names
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert [tensor.stride() for tensor in found] == [tensor.stride() for tensor in expected]


@every_layer
@pytest.mark.parametrize("training", [True, False])
def test_the_ops_give_the_same_bits(name, form, training, device, monkeypatch):
    dtype = torch.float32 if training or form == "complex" else torch.bfloat16
    layer, x = layer_and_input(name, form, device, dtype)
    x = channels_last(x) if form == "complex" else x
    assert_same_without_the_fast_path(layer.train(training), x, monkeypatch)


def test_a_pythons_error_in_backward_keeps_its_type(device, monkeypatch):
    def fail(*arguments):
        raise LookupError("in Python")

    layer, x = layer_and_input("batch", "complex", device)
    monkeypatch.setattr("complexnorm._dispatch.autograd.backward_by_autograd", fail)
    with pytest.raises(LookupError, match="in Python"):
        torch.autograd.grad(layer(x).abs().sum(), layer.weight, create_graph=True)


@pytest.mark.parametrize("with_fast_path", [True, False])
@pytest.mark.parametrize("name", ["batch", "layer"])
def test_a_lazy_clone_is_read_without_a_copy(name, with_fast_path, device, monkeypatch):
    layer, x = layer_and_input(name, "complex", device)
    if not with_fast_path:
        monkeypatch.setattr(loader, "fast_path", lambda *call: None)
    clone = torch._lazy_clone(x)
    layer(clone).abs().sum().backward()
    assert torch._C._is_cow_tensor(clone)


@pytest.mark.parametrize("with_fast_path", [True, False])
def test_running_out_of_memory_raises_torchs_error_and_loses_no_state(
    with_fast_path, device, monkeypatch
):
    layer, x = layer_and_input("batch", "complex", device)
    if not with_fast_path:
        monkeypatch.setattr(loader, "fast_path", lambda *call: None)
    before = copy.deepcopy(layer.state_dict())
    # torch's own allocator raises a bare RuntimeError on the CPU.
    error = RuntimeError if with_fast_path and device.type == "cpu" else torch.OutOfMemoryError
    with pytest.raises(error, match=r"allocate|out of memory"):
        layer(x[:1].expand(2**45, -1, -1, -1))
    torch.testing.assert_close(layer.state_dict(), before)


def test_forward_ad_in_another_thread_does_not_disturb_an_in_place_backward(device):
    layer, x = cn.ComplexBatchNorm(4, inplace=True, device=device), oracle.sample((5, 4), device)
    entered, finished = threading.Event(), threading.Event()

    def hold_a_level():
        with forward_ad.dual_level():
            entered.set()
            finished.wait()

    def gradient():
        return torch.autograd.grad(y.abs().pow(3).sum(), layer.weight, retain_graph=True)

    y, thread = layer(x), threading.Thread(target=hold_a_level)
    expected = gradient()
    thread.start()
    try:
        entered.wait()
        assert torch.equal(*gradient(), *expected)
    finally:
        finished.set()
        thread.join()


def test_input_that_cannot_be_saved_loses_no_state(device):
    layer, x = layer_and_input("batch", "complex", device)
    with torch.inference_mode():
        x = x.clone()
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
        layer(x)
    assert layer.num_batches_tracked == 0


def test_batched_gradient_of_the_second_part_alone(device):
    layer, x = layer_and_input("batch", "pair", device)
    _, im = layer(x)
    directions = torch.randn(2, *im.shape, device=device)
    (found,) = torch.autograd.grad(im, layer.weight, directions, True, is_grads_batched=True)
    oracle.assert_close(found[1], *torch.autograd.grad(im, layer.weight, directions[1]))


IN_PLACE = {
    "training": {},
    "PReLU": {"activation": nn.PReLU(4)},
    "frozen": {"use_global_stats": True},
}


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", IN_PLACE)
def test_a_step_in_place_is_served_and_gives_the_bits_of_the_ops(name, form, monkeypatch):
    layer = cn.ComplexBatchNorm(4, layout=layout_of(form), inplace=True, **IN_PLACE[name])
    x = as_leaf(to_form(oracle.sample((3, 4, 5)), form, torch.float32))

    def step():
        twin, copies = copy.deepcopy(layer), [part.clone() for part in parts_of(x)]
        with ops_run() as names:
            y = parts_of(twin(tuple(copies) if form == "pair" else copies[0]))
            gradients = torch.autograd.grad(y, [*parts_of(x), *twin.parameters()], parts_of(x))
        assert all(a is b for a, b in zip(y, copies, strict=True))
        return ours(names), [*y, *gradients, *twin.buffers()]

    names, found = step()
    assert names == ["complexnorm::forward", "complexnorm::backward"]
    monkeypatch.setattr(loader, "fast_path", lambda *call: None)
    names, expected = step()
    assert "complexnorm::_forward_in_place" in names
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("biases", [1, 4])
def test_mod_relu_is_served_and_gives_the_bits_of_the_ops(biases, form, device, monkeypatch):
    layer = cn.ModReLU(biases, -0.5, device, layout=layout_of(form))
    x = as_leaf(to_form(oracle.sample((3, 4, 5), device), form, torch.float32))

    def step():
        with ops_run() as names:
            y = parts_of(layer(x))
            gradients = torch.autograd.grad(y, [*parts_of(x), layer.bias], parts_of(x))
        return ours(names), [*y, *gradients]

    names, found = step()
    assert names == ["complexnorm::mod_relu", "complexnorm::mod_relu_backward"]
    monkeypatch.setattr(loader, "fast_mod_relu", lambda *call: None)
    names, expected = step()
    assert "complexnorm::_modrelu" in names
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("is_view", [False, True])
def test_a_forward_in_place_without_backward_leaks_nothing(is_view, device):
    layer = cn.ComplexBatchNorm(4, inplace=True, device=device)
    x = oracle.sample((3, 4, 5), device).requires_grad_() * 1
    y = layer(x[1:] if is_view else x)
    storage = StorageWeakRef(y.untyped_storage())
    del x, y
    assert storage.expired()


@pytest.mark.integration
def test_compiled_autograd_takes_a_step_in_place():
    layer, z = cn.ComplexBatchNorm(4, inplace=True), oracle.sample((3, 4, 5)).requires_grad_()
    (expected,) = torch.autograd.grad(layer(z * 1).abs().sum(), z)
    loss = layer(z * 1).abs().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close(z.grad, expected)
