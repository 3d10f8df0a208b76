"""With an example, convert fuses activations. That saves memory and changes nothing else."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import complexnorm as cn
from benchmarks.conversion import saved_bytes, without_norms
from complexnorm._kernels import launch
from tests.drop_ins.originals import assert_matches
from tests.support.state import assert_state_equal, snapshot
from tests.support.watchers import WATCHERS, LoggingDispatchMode

from .networks import (
    STYLES,
    C,
    PairLeakyReLU,
    assert_same_results,
    fused_norms,
    fused_pair,
    native,
    network,
    real_conv,
    sample,
)

every_style = pytest.mark.parametrize("style", STYLES)


@every_style
def test_fused_network_gives_the_same_results_on_any_shape(style):
    model, truth = fused_pair(style)
    assert len(fused_norms(model)) == 3
    assert_same_results(model, truth, sample(style))
    assert_same_results(model, truth, sample(style, (3, C, 5, 7)))
    with torch.inference_mode():
        assert_matches(model.eval()(x := sample(style)), truth.eval()(x))


@every_style
def test_norms_cost_no_memory_for_backward(style):
    x, (model, truth) = sample(style), fused_pair(style)
    assert saved_bytes(model, x) <= 1.02 * saved_bytes(without_norms(model), x)
    assert saved_bytes(model, x) < 0.7 * saved_bytes(cn.convert(truth), x)


@every_style
def test_converting_leaves_no_trace(style):
    model = nn.Sequential(network(style), nn.Identity(), nn.Sequential(nn.Identity()).eval())
    model[1].register_forward_hook(lambda module, args, y: y * torch.rand(()))
    x = sample(style)
    parameters, state, kept = list(model.parameters()), snapshot(model), x.clone()
    modes, random = [module.training for module in model.modules()], torch.get_rng_state()
    cn.convert(model, example=(x,))
    assert len(fused_norms(model)) == 3
    assert all(
        a is b and a.grad is None for a, b in zip(model.parameters(), parameters, strict=True)
    )
    assert list(model.state_dict()) == list(state)
    assert_state_equal(model, state)
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random)
    assert torch.equal(x, kept)


class Block(nn.Module):
    """Its forward is `body(self, x)`, after a convolution."""

    def __init__(self, body, activation=None):
        super().__init__()
        self.conv, self.norm, self.body = real_conv(), native(), body
        self.activation = nn.LeakyReLU(0.2) if activation is None else activation

    def forward(self, x):
        return self.body(self, self.conv(x))


def plain(m, x):
    return m.activation(m.norm(x))


def converted(truth, capsys):
    model = cn.convert(copy.deepcopy(truth), example=lambda m: m(sample()), verbose=True)
    assert_same_results(model, truth, sample())
    return model, capsys.readouterr().out


def stores(m, x):
    m.feature = m.norm(x)
    return m.activation(m.feature)


class Clamped(nn.PReLU):
    def forward(self, x):
        return F.prelu(x, self.weight.abs())


@pytest.mark.parametrize(
    ("body", "activation", "reason"),
    [
        (lambda m, x: m.activation(y := m.norm(x)) + y, None, "also used elsewhere"),
        (
            lambda m, x: m.activation(y := m.norm(x)) + (0 if m.training else y),
            None,
            "also used elsewhere",
        ),
        (lambda m, x: m.activation(y := m.norm(x)) + m.activation(y), None, "each part once"),
        (lambda m, x: m.activation(m.norm(x) + x), None, "does not go straight into a module"),
        (lambda m, x: F.relu(m.norm(x)), None, "does not go straight into a module"),
        (lambda m, x: m.norm(x), None, "returned or stored"),
        (stores, None, "returned or stored"),
        (lambda m, x: x, None, "does not run it"),
        (plain, nn.ReLU6(), "(ReLU6), which does not act as ReLU"),
        (plain, nn.Softplus(50), "does not act as ReLU"),
        (plain, Clamped(), "does not act as ReLU"),
        (plain, nn.Tanh(), "does not act as ReLU"),
    ],
)
def test_norm_is_left_unfused_with_the_reason(body, activation, reason, capsys):
    model, table = converted(Block(body, activation), capsys)
    assert not fused_norms(model)
    assert reason in table


def test_activation_that_differs_between_modes_is_left_unfused(capsys):
    cn.convert(Block(plain, nn.RReLU()), example=(sample(),), verbose=True)
    assert "does not act as ReLU" in capsys.readouterr().out


@pytest.mark.parametrize(
    "case", ["negative slope", "frozen slopes", "frozen rest", "watched backward"]
)
def test_slope_for_each_part(case):
    model, truth = fused_pair(style := "PReLU for each part")
    for block in (model[0], truth[0]):
        block[2].im_module.weight.data.fill_(-0.3 if case == "negative slope" else 0.6)
        block[2].requires_grad_(case != "frozen slopes")
        block[1].requires_grad_(case != "frozen rest")
    if case != "watched backward":
        assert_same_results(model, truth, sample(style))
        return
    x = sample(style)
    losses = [network_(x).abs().sum() for network_ in (model, truth)]
    with LoggingDispatchMode():
        found, expected = (
            torch.autograd.grad(loss, list(network_[0].parameters()))
            for loss, network_ in zip(losses, (model, truth), strict=True)
        )
    assert_matches(dict(enumerate(found)), dict(enumerate(expected)), tolerance=3e-4)


def adds_in_place(m, x):
    y = plain(m, x)
    y += x
    return m.activation(y)


def penalises_gradient(m, x):
    y = plain(m, x)
    return y + torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(
    ("body", "activation", "kept"),
    [
        (lambda m, x: plain(m, x) + x, None, "output"),
        (lambda m, x: m.activation(plain(m, x)) + m.activation(x), None, "output"),
        (lambda m, x: m.activation(input=m.norm(x)), None, "output"),
        (
            lambda m, x: (m.activation(y := m.norm(x)), 2 * y)[1],
            nn.LeakyReLU(inplace=True),
            "output",
        ),
        (plain, nn.Sequential(nn.LeakyReLU(), nn.Tanh()), "output"),
        (plain, nn.ReLU(), "input"),
        (adds_in_place, None, "input"),
        (penalises_gradient, None, "input"),
    ],
)
def test_norm_is_fused_and_keeps_what_is_safe(body, activation, kept, capsys):
    _, table = converted(Block(body, activation), capsys)
    assert f"backward keeps its {kept}" in table


def test_fusion_that_changes_the_results_is_undone(capsys):
    def peeks(m, x):  # in a way that no watcher sees
        y = m.norm(x)
        with torch._C._DisableTorchDispatch():
            least = float(y.detach().min())
        return m.activation(y) * least

    model, table = converted(nn.Sequential(Block(plain), Block(peeks), Block(plain)), capsys)
    assert fused_norms(model) == [model[0].norm, model[2].norm]
    assert "results changed" in table


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.activation(x),
        lambda m, x: m.activation(plain(m, x)),
        lambda m, x: m.activation(x) + plain(m, x),
        *(
            body
            for again in (True, False)
            for body in (
                lambda m, x, r=again: checkpoint(m.activation, m.norm(x), use_reentrant=r),
                lambda m, x, r=again: m.activation(checkpoint(m.norm, x, use_reentrant=r)),
                lambda m, x, r=again: checkpoint(
                    lambda x: m.activation(plain(m, x)), x, use_reentrant=r
                ),
            )
        ),
    ],
)
def test_each_tensor_is_activated_once_on_a_path_that_the_example_never_took(body, capsys):
    model, _ = converted(truth := Block(plain), capsys)
    model.body = truth.body = body
    assert_same_results(model, truth, sample())


def test_layer_that_works_in_place_is_fused_too(capsys):
    truth = nn.Sequential(Block(plain), real_conv())
    truth[0].norm.inplace = True
    model, _ = converted(truth, capsys)
    assert saved_bytes(model, sample()) < 0.7 * saved_bytes(truth, sample())


def test_part_that_did_not_come_from_the_norm_is_activated():
    model, truth = fused_pair("pair in place")
    re, im = sample().chunk(2, 1)
    found, expected = (
        activation(norm(re, im)[0], im.clone())
        for _, norm, activation in (model.blocks[0], truth.blocks[0])
    )
    assert isinstance(model.blocks[0][2], PairLeakyReLU)
    assert_matches(torch.cat(found), torch.cat(expected))


def doubling(module, args, output):
    return 2 * output + output.min().detach()


CHANGES = {
    "hook on the norm": lambda block: block[1].register_forward_hook(doubling),
    "hook on the activation": lambda block: block[2].register_forward_pre_hook(
        lambda m, args: args[0] + 1
    ),
    "hook on its child": lambda block: block[2][0].register_forward_hook(doubling),
    "new slope": lambda block: setattr(block[2][0], "negative_slope", 0.5),
    "new child": lambda block: block[2].__setitem__(0, nn.Tanh()),
    "new activation": lambda block: block.__setitem__(2, nn.Tanh()),
    "module in between": lambda block: block.insert(2, nn.Hardtanh()),
    "activation of its own": lambda block: setattr(block[1], "activation", nn.PReLU()),
    "in place": lambda block: (
        setattr(block[1], "inplace", True),
        setattr(block[2][0], "inplace", False),
    ),
    "singular weight": lambda block: block[1].weight.data[:, 1].copy_(block[1].weight.data[:, 0]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_model_may_be_changed_after_fusing(change):
    model, truth = fused_pair("activation in a sequential")
    model(x := sample()), truth(x)
    for network_ in (model, truth):
        CHANGES[change](network_[1])
    assert_same_results(model, truth, x)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@every_style
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, cn.convert])
def test_copy_stays_fused(style, duplicate):
    model, truth = fused_pair(style)
    size = saved_bytes(copy.deepcopy(model), x := sample(style))
    model = duplicate(model)
    assert_same_results(model, truth, x)
    assert saved_bytes(model, x) == size


def test_second_example_decides_afresh(capsys):
    model, _ = converted(truth := Block(plain), capsys)
    assert fused_norms(cn.convert(model, example=(sample(),)))
    model.body = truth.body = lambda m, x: m.activation(y := m.norm(x)) + y
    assert not fused_norms(cn.convert(model, example=(sample(),)))
    assert type(model.activation) is nn.LeakyReLU
    assert_same_results(model, truth, sample())


@pytest.mark.parametrize("calls_that_work", [0, 2])
def test_example_that_raises_changes_nothing(calls_that_work):
    model = network("child for each part")
    model.append(
        cn.convert(network("child for each part"), example=(sample("child for each part"),))
    )
    modules, state, calls = [(m, type(m)) for m in model.modules()], snapshot(model), []

    def example(model):
        calls.append(model(sample("child for each part")))
        if len(calls) > calls_that_work:
            raise KeyError("no such batch")
        return calls[-1]

    with pytest.raises(KeyError, match="no such batch"):
        cn.convert(model, example=example)
    assert [(m, type(m)) for m in model.modules()] == modules
    assert len(fused_norms(model)) == 3
    assert_state_equal(model, state)


def test_bad_examples_are_refused():
    with pytest.raises(TypeError, match=r"example must be a tuple .* got Tensor"):
        cn.convert(network("shared"), example=sample())
    with pytest.raises(ValueError, match="gave no tensor"):
        cn.convert(network("shared"), example=lambda model: model(sample()).shape)


@pytest.mark.parametrize("style", ["shared", "PReLU for each real channel"])
def test_higher_derivative_says_what_to_do(style):
    model, _ = fused_pair(style)
    y = model(x := sample().requires_grad_())
    with pytest.raises(RuntimeError, match="convert without `example`"):
        torch.autograd.grad(y.square().sum(), x, create_graph=True)


@pytest.mark.parametrize("part", ["all", "norm", "activation"])
def test_compiled_in_whole_or_in_part(part):
    torch.compiler.reset()
    model, truth = fused_pair("activation in a sequential")
    module = {"all": model, "norm": model[0][1], "activation": model[0][2]}[part]
    module.compile(backend="aot_eager", fullgraph=part == "all")
    assert_same_results(model, truth, sample())


@pytest.mark.parametrize("style", ["sequential", "child for each part"])
def test_exported_and_traced(style):
    (model, truth), x = fused_pair(style), sample(style)
    assert_matches(torch.export.export(model.eval(), (x,)).module()(x), truth.eval()(x))
    assert_matches(torch.fx.symbolic_trace(model)(x), truth(x))
    assert_matches(torch.vmap(model)(x[None])[0], truth(x))
    ensemble = {name: parameter[None] for name, parameter in model.named_parameters()}
    y = torch.vmap(lambda parameters: torch.func.functional_call(model, parameters, x))(ensemble)
    assert_matches(y[0], truth(x))


@pytest.mark.parametrize("watcher", ["dispatch mode", "checkpoint saving all", "subclass"])
def test_watched(watcher):
    model, truth = fused_pair()
    assert_same_results(
        model, truth, sample(), lambda x: WATCHERS[watcher](model, x).as_subclass(torch.Tensor)
    )


def test_forward_waits_once_for_all_tests_of_invertibility(monkeypatch):
    (model, _), events = fused_pair(), []
    model(sample())
    for name in ("test_invertibility", "forward"):
        original = getattr(launch, name)
        monkeypatch.setattr(
            launch, name, lambda *a, n=name, f=original: (events.append(n), f(*a))[1]
        )
    for _ in range(2):
        model(sample())
    assert events == (3 * ["test_invertibility"] + 3 * ["forward"]) * 2


def test_fused_model_is_freed_without_the_collector():
    model, _ = fused_pair("sequential")
    model(sample()).sum().backward()
    gc.collect()
    references = [weakref.ref(item) for item in (*model.modules(), *model.parameters())]
    gc.disable()
    try:
        del model
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_without_kernels_the_results_are_the_same(reference):
    model, truth = fused_pair()
    assert_same_results(model, truth, sample())
