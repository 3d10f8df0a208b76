"""The example runs twice, and leaves no trace."""

import collections
import copy
import pickle
import random
import threading
import types

import cplxmodule
import numpy as np
import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.recompute.models import Net, batch, norm
from tests.support.state import assert_state_equal, snapshot
from tests.support.watchers import needs_torchscript

from .networks import STYLES, network, recomputing_norms, sample

UNSET = object()


@pytest.mark.parametrize("style", STYLES)
def test_state_modes_gradients_and_arguments_stay(style):
    model = nn.Sequential(network(style), nn.Sequential(nn.Identity()).eval())
    x = sample(style)
    parameters, state, kept = list(model.parameters()), snapshot(model), x.clone()
    modes = [module.training for module in model.modules()]
    others = [(m, type(m), dict(vars(m))) for m in model.modules() if isinstance(m, nn.PReLU)]
    cn.convert(model, example=lambda m: (y := m(x), y.abs().sum().backward())[0])
    assert len(recomputing_norms(model)) == 3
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
        self.level, self.sentinel = np.zeros(2), UNSET
        self.generators = random.Random(0), torch.Generator().manual_seed(0)
        self.last = self.a(batch())  # it has a graph

    def forward(self, x):
        assert self.sentinel is UNSET
        self.history.append(x)
        self.seen.add(x.shape)
        self.counts["calls"].append(random.random() + np.random.rand() + torch.rand(()))
        self.cache.frames.append(self.generators[0].random())
        self.cache.total += torch.rand((), generator=self.generators[1])
        self.level += 1
        self.last.mul_(2)
        self.new = x.mul_(2)
        return super().forward(x)


def test_no_container_and_no_random_generator_keeps_a_trace():
    def traces():
        generators = random.getstate(), np.random.get_state(), model.generators[0].getstate()
        tensors = torch.get_rng_state(), model.generators[1].get_state(), model.last.detach(), x
        state = model.history, model.seen, model.level, list(model.counts), list(vars(model))
        cache = model.cache.frames, model.cache.total.item()
        return pickle.dumps((generators, [t.tolist() for t in tensors], state, cache))

    model, x = Streaming(), batch()
    before = traces()
    assert len(recomputing_norms(cn.convert(model, example=(x,)))) == 2
    assert traces() == before


def test_object_that_the_class_leaves_out_of_copies_is_not_copied():
    class Trainer:
        def __deepcopy__(self, memo):
            pytest.fail("it holds the data set")

    class Attached(Net):
        def __getstate__(self):
            return {**vars(self), "trainer": None}

    model = Attached()
    model.trainer = Trainer()
    assert recomputing_norms(cn.convert(model, example=(batch(),)))


@needs_torchscript
def test_scripted_child_keeps_its_state():
    model = nn.Sequential(norm(), torch.jit.script(nn.BatchNorm2d(8))).eval()
    state = snapshot(model)
    assert recomputing_norms(cn.convert(model, example=(batch(),)))
    assert_state_equal(model, state)
    assert not model[1].training


def test_cplxmodule_network():
    model = nn.Sequential(cplxmodule.nn.CplxConv2d(8, 8, 1), cplxmodule.nn.CplxBatchNorm2d(8))
    assert recomputing_norms(cn.convert(model, example=(cplxmodule.Cplx(batch(), batch()),)))


@pytest.mark.parametrize("blocks", [1, 20])
def test_example_runs_once_in_each_mode(blocks):
    modes = []
    model = nn.Sequential(*(Net(lambda y: y.data.mul_(2) + y) for _ in range(blocks)))
    cn.convert(model, example=lambda m: modes.append(m.training) or m(batch()))
    assert modes == [True, False]


def test_example_may_work_in_eval_mode_only():
    model = cn.convert(Net(), example=(torch.randn(1, 8, 1, 1),))
    assert len(recomputing_norms(model)) == 2
    assert model.training


def test_example_that_raises_changes_nothing():
    style = "child for each part"
    model = network(style).append(cn.convert(network(style), example=(sample(style),)))
    modules, state = [(m, type(m)) for m in model.modules()], snapshot(model)
    with pytest.raises(KeyError, match="no such batch"):
        cn.convert(model, example=lambda m: {0: m(sample(style))}["no such batch"])
    assert [(m, type(m)) for m in model.modules()] == modules
    assert len(recomputing_norms(model)) == 3
    assert_state_equal(model, state)


def test_bad_examples_are_refused():
    with pytest.raises(TypeError, match=r"example must be a tuple .* got Tensor"):
        cn.convert(Net(), example=batch())
    with pytest.raises(ValueError, match="gave no tensor"):
        cn.convert(Net(), example=lambda model: model(batch()).shape)


def test_pickle_of_a_part_holds_only_that_part():
    model = nn.Sequential(
        nn.Linear(100, 100), nn.Linear(100, 8), cn.ComplexRMSNorm(4, layout="halves")
    )
    converted = cn.convert(copy.deepcopy(model), example=(torch.randn(3, 100),))
    assert len(pickle.dumps(converted[1:])) < len(pickle.dumps(model[1:])) + 100
