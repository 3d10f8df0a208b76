"""A norm does not recompute if the example writes to its tensors behind autograd's back."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import complexnorm as cn
from tests.convert.networks import recomputing_norms

from .models import Net, assert_same_bits, batch, gradients, norm

pytestmark = pytest.mark.usefixtures("replays")


def rebind(y):
    y.data = y.data.clamp(-6, 6)


def through_a_pointer(y):
    ctypes.memset(y.data_ptr(), 0, 16)


# All but the last change no value of the example.
WRITES = {
    "data": lambda y: y.data.clamp_(-6, 6),
    "out": lambda y: torch.clamp(y.data, -6, 6, out=y.data),
    "foreach": lambda y: torch._foreach_clamp_max_([y.data], 6),
    "rebinding": rebind,
    "numpy": lambda y: (array := y.detach().numpy()).clip(-6, 6, out=array),
    "dlpack": lambda y: torch.from_dlpack(y.detach()).clamp_(-6, 6),
    "pointer": through_a_pointer,
}


@pytest.mark.parametrize("target", ["output", "activation"])
@pytest.mark.parametrize("how", WRITES)
def test_write_turns_that_norm_off(how, target, capsys):
    def middle(y):
        if target == "output":
            WRITES[how](y)
        a = F.relu(y)
        if target == "activation":
            WRITES[how](a)
        return a

    model = assert_same_bits(Net(middle), batch(), lambda m, x: gradients(m, m(x**9)))
    assert recomputing_norms(model) == [model.next_norm]
    cn.convert(model, example=(batch(),), verbose=True)
    assert "does not recompute, because autograd may miss a write" in capsys.readouterr().out


class Quantised(Net):
    def __init__(self, in_training, target="output"):
        super().__init__()
        self.in_training, self.target = in_training, target

    def forward(self, x):
        y = self.norm(hidden := self.a(x))
        copy = F.leaky_relu(F.dropout(y, 0.1))
        if self.training == self.in_training:
            {"input": hidden, "output": y, "copy": copy}[self.target].data.clamp_(-60, 60)
        return self.next_norm(self.b(copy.double().float()))


@pytest.mark.parametrize("target", ["input", "output", "copy"])
@pytest.mark.parametrize("in_training", [True, False])
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad])
def test_write_is_found_in_either_mode_with_or_without_a_graph(in_training, target, context):
    model = cn.convert(Quantised(in_training, target), example=context()(lambda m: m(batch())))
    assert recomputing_norms(model) == [model.next_norm]


def test_write_to_the_slope_after_its_use_is_found():
    model = Net(nn.PReLU())
    model.b.register_forward_hook(lambda m, x, y: y + 0 * model.middle.weight.data.clamp_(0, 1))
    assert recomputing_norms(cn.convert(model, example=(batch(),))) == [model.next_norm]


def test_norm_may_run_in_another_thread():
    with ThreadPoolExecutor(1) as pool:
        model = cn.convert(Net(), example=lambda m: pool.submit(m, batch()).result())
    assert len(recomputing_norms(model)) == 2


def test_table_says_which_norms_gain(capsys):
    model = Net()
    model.c = nn.Identity()
    cn.convert(model, example=(batch(),), verbose=True)
    _, first, last, _ = capsys.readouterr().out.splitlines()
    assert first.endswith("; recomputes")
    assert last.endswith("; recomputes, but that gains nothing on the example")


def test_write_after_the_last_norm_is_found():
    def example(model):
        through_a_pointer(y := model(batch()))
        return y.sin()

    assert not recomputing_norms(cn.convert(norm(), example=example))


def shuffled(y):
    return F.relu_(y.transpose(1, 2).reshape(y.shape))


def accumulated(y):
    total = torch.zeros_like(y)
    total += y.relu()
    return F.dropout(total)


@pytest.mark.parametrize(
    "middle", [shuffled, accumulated, F.relu_, nn.SiLU(True), lambda y: y.detach().mul_(2) + y]
)
def test_writes_that_autograd_sees_leave_it_on(middle):
    assert len(recomputing_norms(assert_same_bits(Net(middle), batch()))) == 2


@pytest.mark.parametrize(
    ("example", "reason"),
    [
        (lambda m: m.next_norm(batch()), "the example does not run it"),
        (lambda m: checkpoint(m, batch(), use_reentrant=False), "it runs under a checkpoint"),
        (None, "there is no example"),
    ],
)
def test_table_says_why_a_norm_is_off(example, reason, capsys):
    model = cn.convert(Net(), example=example, verbose=True)
    assert model.norm not in recomputing_norms(model)
    assert f"does not recompute, because {reason}" in capsys.readouterr().out.splitlines()[1]


def test_without_kernels_the_table_says_so(reference, capsys):
    assert not recomputing_norms(cn.convert(Net(), example=(batch(),), verbose=True))
    assert "it runs without the kernels" in capsys.readouterr().out


def test_each_example_decides_afresh_and_the_switch_turns_it_off(capsys):
    model = cn.convert(Net(), example=(batch(),))
    assert len(recomputing_norms(cn.convert(model))) == 2
    model.middle = lambda y: y.data.relu_() + y
    assert len(recomputing_norms(cn.convert(model, example=(batch(),)))) == 1
    cn.convert(model, example=(batch(),), recompute=False, verbose=True)
    assert not recomputing_norms(model)
    assert capsys.readouterr().out.count("because recompute is False") == 2
