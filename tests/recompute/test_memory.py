"""What stays alive with recomputing, as the allocator counts it."""

import copy
import gc
import io
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import complexnorm as cn
from benchmarks.allocations import alive_after, allocations_of
from complexnorm._convert import survey
from complexnorm._rules.ruled import rule_of
from tests.convert.networks import OnEachPart
from tests.drop_ins import originals, per_sample_originals
from tests.support.forms import FORMS, layout_of, map_parts, parts_of, to_form

from .models import Net, assert_same_bits, batch, loss_of

BLOCKS, C = 4, 4
SHAPE = (2, C, 64, 80)
ACTIVATIONS = {
    "ReLU": nn.ReLU,
    "LeakyReLU": partial(nn.LeakyReLU, 0.2),
    "PReLU": nn.PReLU,
    "GELU": nn.GELU,
    "tanh GELU": partial(nn.GELU, "tanh"),
    "SiLU": nn.SiLU,
    "ReLU in place": partial(nn.ReLU, inplace=True),
    "LeakyReLU in place": partial(nn.LeakyReLU, 0.2, inplace=True),
    "SiLU in place": partial(nn.SiLU, inplace=True),
}


class Conv(nn.Module):
    """A complex convolution that saves nothing but its input."""

    def __init__(self, form):
        super().__init__()
        self.form = form
        self.re, self.im = (nn.Conv2d(C, C, 1, bias=False) for _ in range(2))

    def forward(self, x):
        if self.form == "pair":
            return self.re(x[0]) - self.im(x[1]), self.re(x[1]) + self.im(x[0])
        axis = 1 if self.form == "halves" else -1
        real = torch.view_as_real(x) if x.is_complex() else x
        parts = real.chunk(2, 1) if self.form == "halves" else real.unbind(-1)
        pair = self.re(parts[0]) - self.im(parts[1]), self.re(parts[1]) + self.im(parts[0])
        y = torch.cat(pair, axis) if self.form == "halves" else torch.stack(pair, axis)
        return torch.view_as_complex(y) if x.is_complex() else y


class Activation(nn.Module):
    def __init__(self, build):
        super().__init__()
        self.module = build()

    def forward(self, x):
        if isinstance(x, torch.Tensor) and x.is_complex():
            return torch.view_as_complex(self.module(torch.view_as_real(x)))
        return map_parts(self.module, x)


def chain(form, activation, norm=cn.ComplexBatchNorm2d, blocks=BLOCKS):
    def block():
        return nn.Sequential(Conv(form), norm(C, layout=layout_of(form)), activation())

    return nn.Sequential(*(block() for _ in range(blocks)))


def sample(form):
    return to_form(torch.randn(SHAPE, dtype=torch.complex64), form)


def tensors_in_one_block(model, x):
    """How many more tensors are alive after all blocks than after all but one."""
    size = sum(part.nbytes for part in parts_of(x))
    return (alive_after(model, x) - alive_after(model[:-1], x)) / size


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("form", "name"),
    # In place on a view, autograd hides the activation's node.
    [(f, n) for f in FORMS for n in ACTIVATIONS if not (f == "complex" and "place" in n)],
)
def test_one_tensor_a_block_is_alive_after_forward_and_none_after_backward(
    form, name, no_collector
):
    def step(model, x):
        loss = sum(map(loss_of, parts_of(model(x))))
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    x = sample(form)
    model = assert_same_bits(chain(form, lambda: Activation(ACTIVATIONS[name])), x, step)
    assert 1 <= tensors_in_one_block(model, x) < 1.01
    assert allocations_of(lambda: step(model, x)).alive < 0.02 * parts_of(x)[0].nbytes
    assert tensors_in_one_block(cn.convert(model, recompute=False), x) >= 2


@pytest.mark.parametrize("name", ["ReLU", "LeakyReLU", "PReLU", "GELU", "SiLU"])
@pytest.mark.parametrize("with_rule", [False, True])
def test_parts_that_are_activated_apart_and_joined(name, with_rule, monkeypatch):
    if not with_rule:
        monkeypatch.setattr(survey, "SHIPPED", {})
    model = chain("complex", lambda: OnEachPart(ACTIVATIONS[name]))
    model = assert_same_bits(model, x := sample("complex"))
    assert bool(rule_of(model[0][2])) == (with_rule and name != "PReLU")
    assert 1 <= tensors_in_one_block(model, x) < 1.01


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_own", [False, True])
def test_mod_relu_is_recomputed(form, is_own):
    def mod_relu():
        return cn.ModReLU(C, -0.5, layout=layout_of(form))

    def norm(*args, **options):
        return cn.ComplexBatchNorm(*args, **options, activation=mod_relu() if is_own else None)

    def step(model, x):
        loss = sum(map(loss_of, parts_of(model(x))))
        return torch.autograd.grad(loss, list(model.parameters()))

    model = chain(form, nn.Identity if is_own else mod_relu, norm)
    model = assert_same_bits(model, x := sample(form), step)
    assert 1 <= tensors_in_one_block(model, x) < 1.01


def test_norm_with_its_own_activation():
    norm = partial(cn.ComplexGroupNorm, 2, activation=nn.PReLU(C))
    model = assert_same_bits(chain("halves", nn.Identity, norm), x := sample("halves"))
    assert 1 <= tensors_in_one_block(model, x) < 1.01


@pytest.mark.parametrize("norm", [cn.ComplexLayerNorm, cn.ComplexRMSNorm])
def test_transformer_block_keeps_no_output_of_its_norm(norm):
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    def block():
        return Residual(norm(256, layout="halves"), nn.Linear(512, 512))

    x = torch.randn(4, 50, 512)
    model = assert_same_bits(nn.Sequential(*(block() for _ in range(BLOCKS))), x)
    assert 1 <= tensors_in_one_block(model, x) < 1.05


@pytest.mark.parametrize("name", [*originals.ORIGINALS, *per_sample_originals.PER_SAMPLE])
def test_drop_in(name, replays):
    class Twice(nn.Module):
        def forward(self, z):
            for _ in range(2):
                z = originals.call(self.layer, name, z.cos())
            return z

    def read(module, arguments, output):
        parts = (output.real, output.imag) if name == "cplxmodule" else parts_of(output)
        activated = [Activation(nn.ReLU)(part) for part in parts]
        if name == "cplxmodule":
            return type(output)(*activated)
        return tuple(activated) if isinstance(output, tuple) else activated[0]

    model, z = Twice(), originals.sample(per_sample_originals.SHAPE).requires_grad_()
    is_batch_norm = name in originals.ORIGINALS
    layer = originals.drop_in(name, 4) if is_batch_norm else per_sample_originals.drop_in(name)
    model.layer = originals.randomize(layer)
    model.layer.register_forward_hook(read)
    assert_same_bits(model, z)
    assert len(replays) == 1


def test_small_tensors_are_left_alone():
    model = cn.convert(Net(), example=(x := batch(),))
    assert alive_after(model, x) == alive_after(Net(), x)
    large = torch.randn(2, 8, 64, 80)
    assert alive_after(model, large) <= alive_after(Net(), large) - 0.99 * large.nbytes


def test_norm_whose_backward_keeps_no_input_is_left_alone():
    model = Net(first_norm=cn.ComplexBatchNorm(4, affine=False, layout="halves")).eval()
    x = torch.randn(2, 8, 64, 80)
    converted = cn.convert(copy.deepcopy(model), example=(x,))
    y = converted.b(converted.norm(converted.a(x)))
    converted.next_norm(y)
    assert y.grad_fn._raw_saved_input.unpack_hook is None


def test_each_output_is_computed_once_for_all_readers_in_each_backward(replays, no_collector):
    def middle(y):
        a = F.gelu(y)
        return a.sin() + a.cos() + y.sin()

    model = cn.convert(Net(middle), example=(x := torch.randn(2, 8, 64, 80),))
    loss = loss_of(model(x))
    for count in (1, 2):
        backward = partial(torch.autograd.grad, loss, model.a.weight, retain_graph=True)
        assert allocations_of(backward).alive < 0.01 * x.nbytes
        assert len(replays) == count


def test_tensor_that_is_still_alive_is_used(replays):
    model, held = cn.convert(Net(), example=(batch(),)), []
    loss_of(model(batch(), lambda y: held.append(y.relu()) or held[0])).backward()
    assert not replays


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, cn.convert])
def test_copy_recomputes_too(duplicate):
    model = cn.convert(chain("halves", nn.ReLU), example=(x := sample("halves"),))
    assert tensors_in_one_block(duplicate(model), x) < 1.01


def test_graph_and_model_are_freed_without_the_collector(no_collector):
    model = cn.convert(chain("halves", nn.PReLU), example=(x := sample("halves"),))
    assert allocations_of(lambda m=model: m(x).shape).alive == 0
    references = [weakref.ref(item) for item in (*model.modules(), *model.parameters())]
    del model
    assert not any(reference() is not None for reference in references)
