"""The example runs twice, and leaves no trace."""

import collections
import dataclasses
import gc
import pickle
import random
import threading
import types
import weakref

import cplxmodule
import numpy as np
import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.drop_ins import stand_ins
from tests.drop_ins.originals import is_converted
from tests.support.state import assert_state_equal, snapshot
from tests.support.watchers import needs_torchscript

from .networks import STYLES, network, sample


def batch():
    return torch.randn(3, 8, 6, 7)


def norm():
    return stand_ins.Dccrn(8)


def converted_norms(model):
    return [m for m in model.modules() if is_converted(m) and isinstance(m, cn.ComplexNorm)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(8, 8, 1, bias=False), nn.Conv2d(8, 8, 1, bias=False)
        self.norm = norm()

    def forward(self, x):
        return self.b(self.norm(self.a(x)))


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


@pytest.mark.parametrize("style", STYLES)
def test_state_modes_gradients_and_arguments_stay(style):
    model = nn.Sequential(network(style), nn.Sequential(nn.Identity()).eval())
    x = sample(style)
    parameters, state, kept = list(model.parameters()), snapshot(model), x.clone()
    modes = [module.training for module in model.modules()]
    others = [(m, type(m), dict(vars(m))) for m in model.modules() if isinstance(m, nn.PReLU)]
    cn.convert(model, example=lambda m: (y := m(x), y.abs().sum().backward())[0])
    assert sum(isinstance(m, cn.ComplexNorm) for m in model.modules()) == 3
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert all(parameter.grad is None for parameter in parameters)
    assert list(model.state_dict()) == list(state)
    assert_state_equal(model, state)
    assert [module.training for module in model.modules()] == modes
    assert others == [(m, type(m), vars(m)) for m, _, _ in others]
    assert torch.equal(x, kept)


class Streaming(Net):
    def __init__(self):
        super().__init__()
        self.history, self.seen = collections.deque(maxlen=8), set()
        self.counts = collections.defaultdict(list, lock=threading.Lock())
        self.cache = types.SimpleNamespace(frames=[], total=torch.zeros(()))
        self.level, self.slotted, self.record = np.zeros(2), Slotted(), self.history.append
        self.register_buffer("window", torch.zeros(3))
        self.newest = self.window[-1:]
        self.generators = random.Random(0), torch.Generator().manual_seed(0)
        self.last = self.a(batch())  # it has a graph
        self.states = [self.a(batch())]

    def forward(self, x):
        self.record(x)
        self.slotted.count += 1
        self.window += self.a.weight.abs().sum()
        assert self.newest > 0
        self.b.weight.data = 2 * self.b.weight.data
        self.seen.add(x.shape)
        self.counts["calls"].append(random.random() + np.random.rand() + torch.rand(()))
        self.cache.frames.append(self.generators[0].random())
        self.cache.total += torch.rand((), generator=self.generators[1])
        self.level += 1
        self.last.mul_(2)
        self.states[0].detach().add_(1)
        self.new = x.mul_(2)
        return super().forward(x)


def test_no_container_and_no_random_generator_keeps_a_trace():
    def traces():
        generators = random.getstate(), np.random.get_state(), model.generators[0].getstate()
        tensors = torch.get_rng_state(), model.generators[1].get_state(), model.last.detach(), x
        state = model.history, model.seen, model.level, list(model.counts), list(vars(model))
        cache = model.cache.frames, model.cache.total.item(), model.slotted
        tensors += model.window, model.b.weight, model.states[0]
        state += model.window.is_leaf, model.window._version, model.last.grad_fn.name()
        return pickle.dumps((generators, [t.tolist() for t in tensors], state, cache))

    model, x = Streaming(), batch()
    before = traces()
    assert len(converted_norms(cn.convert(model, example=(x,)))) == 1
    assert traces() == before


def test_object_that_the_class_leaves_out_of_copies_is_not_searched():
    class DataSet(list):
        def __iter__(self):
            pytest.fail("it may be huge")

    class Attached(Net):
        def __getstate__(self):
            return {**vars(self), "trainer": None}

    model = Attached()
    model.trainer = types.SimpleNamespace(data=DataSet())
    assert converted_norms(cn.convert(model, example=(batch(),)))


def test_hook_that_removes_itself_is_still_to_run():
    def initialise(module, arguments):
        module.weight.data.fill_(0.5)
        handle.remove()

    model = Net()
    handle, weight = model.a.register_forward_pre_hook(initialise), model.a.weight.detach().clone()
    cn.convert(model, example=(batch(),))
    assert torch.equal(model.a.weight, weight)
    model(batch())
    assert model.a.weight.eq(0.5).all()


def test_example_sees_the_models_own_objects():
    def example(model):
        assert id(model.a.weight) in scales
        assert model.a.weight.scale == 2
        model(batch())
        return types.SimpleNamespace(features=model.features["a"])

    model = Net()
    model.a.weight.scale, model.features = 2, (features := {})
    scales = {id(model.a.weight)}
    model.a.register_forward_hook(lambda module, arguments, y: features.update(a=y))
    assert converted_norms(cn.convert(model, example=example))
    assert not features


def test_model_and_example_may_come_from_inference_mode():
    with torch.inference_mode():
        assert converted_norms(cn.convert(Net(), example=(batch(),)))


@needs_torchscript
def test_scripted_child_keeps_its_state():
    model = nn.Sequential(norm(), torch.jit.script(nn.BatchNorm2d(8))).eval()
    state = snapshot(model)
    assert converted_norms(cn.convert(model, example=(batch(),)))
    assert_state_equal(model, state)
    assert not model[1].training


def test_cplxmodule_network():
    model = nn.Sequential(cplxmodule.nn.CplxConv2d(8, 8, 1), cplxmodule.nn.CplxBatchNorm2d(8))
    assert converted_norms(cn.convert(model, example=(cplxmodule.Cplx(batch(), batch()),)))


@pytest.mark.parametrize("blocks", [1, 20])
def test_example_runs_once_in_each_mode(blocks):
    modes = []
    model = nn.Sequential(*(Net() for _ in range(blocks)))
    cn.convert(model, example=lambda m: modes.append(m.training) or m(batch()))
    assert modes == [True, False]


def test_example_may_work_in_eval_mode_only():
    model = cn.convert(cn.convert(Net()), example=(torch.randn(1, 8, 1, 1),))
    assert len(converted_norms(model)) == 1
    assert model.training
    gc.disable()
    try:
        reference = weakref.ref(cn.convert(cn.convert(Net()), example=(torch.randn(1, 8, 1, 1),)))
        assert reference() is None
    finally:
        gc.enable()


def test_example_that_raises_changes_nothing():
    style = "child for each part"
    model = network(style).append(cn.convert(network(style), example=(sample(style),)))
    modules, state = [(m, type(m)) for m in model.modules()], snapshot(model)
    with pytest.raises(KeyError, match="no such batch"):
        cn.convert(model, example=lambda m: {0: m(sample(style))}["no such batch"])
    assert [(m, type(m)) for m in model.modules()] == modules
    assert len(converted_norms(model)) == 3
    assert_state_equal(model, state)


def test_bad_example_is_refused():
    with pytest.raises(TypeError, match=r"example must be a tuple .* got Tensor"):
        cn.convert(Net(), example=batch())
