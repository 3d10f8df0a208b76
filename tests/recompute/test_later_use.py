"""However the model is used after its example, it gives the same bits as without recomputing."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import complexnorm as cn
from complexnorm._recompute import release
from tests.convert import networks
from tests.support.watchers import WATCHERS, LoggingDispatchMode

from .models import Net, assert_equal, assert_same_bits, batch, conv, gradients, loss_of, norm

pytestmark = pytest.mark.usefixtures("replays")


@pytest.mark.parametrize("style", networks.STYLES)
def test_network_gives_its_originals_results_on_any_shape(style, replays):
    model, truth = networks.converted_pair(style)
    networks.assert_same_results(model, truth, networks.sample(style))
    assert len(replays) == 4  # the first two norms, in each mode
    networks.assert_same_results(model, truth, networks.sample(style, (3, networks.C, 5, 7)))


def written(tensor, how):
    with torch.set_grad_enabled(how != "no_grad"):
        (tensor.detach() if how == "detach" else tensor).mul_(1.5)
    return tensor


def many_views(y):
    pairs = y.view(-1, 2)
    for _ in range(sys.getrecursionlimit() // 2):
        pairs = torch.view_as_real(torch.view_as_complex(pairs))
    return F.relu(pairs).view_as(y)


def many_joins(y):
    z = torch.complex(y.relu(), y)
    for _ in range(40):
        z = torch.complex(z.imag, z.real)
    return z.real


def with_gradient_hook(y):
    y.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return F.relu(y)


MIDDLES = {
    "residual": lambda y: F.leaky_relu(y + y.roll(1, 0), 0.2),
    "residual in place": lambda y: F.leaky_relu(y, 0.2).add_(y),
    "dropout": lambda y: F.relu(F.dropout(y)),
    "second reader": lambda y: F.relu(y) * y,
    "two activations": lambda y: F.relu(written(F.leaky_relu(y, 0.2), "no_grad")),
    "straight through": lambda y: y + (y.relu() - y).detach(),
    "gradient hook": with_gradient_hook,
    "many views": many_views,
    "many joins": many_joins,
    "in place on a view": lambda y: F.relu_(y.view(-1)).view_as(y),
    "clone before a write": lambda y: F.silu(y.clone()) + written(y, "no_grad").relu(),
    "sparse": lambda y: torch.sparse.mm(torch.eye(3).to_sparse(), y.relu().flatten(1)).view_as(y),
    "index": lambda y: F.relu(y)[torch.arange(len(y))],
    **{
        f"output written under {how}": lambda y, how=how: F.relu(written(y, how))
        for how in ("no_grad", "detach", "autograd")
    },
    **{
        f"activation written under {how}": lambda y, how=how: written(F.gelu(y), how)
        for how in ("no_grad", "detach", "autograd")
    },
    "joined parts written": lambda y: written(torch.complex(y, y.relu()), "no_grad").real,
    "written before an activation in place": lambda y: F.relu_(written(y, "no_grad")),
    "written after an activation": lambda y: F.relu(y) + 0 * written(y, "no_grad"),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_code_between_the_norm_and_its_reader(name):
    assert_same_bits(Net(), batch(), lambda m, x: gradients(m, m(x, MIDDLES[name])))


def test_cast_that_did_nothing_on_the_example():
    def run(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = model(x.contiguous(memory_format=torch.channels_last))
        return gradients(model, y)

    assert_same_bits(Net(lambda y: F.leaky_relu(y.float().contiguous())), batch(), run)
    assert_same_bits(Net(nn.PReLU()), 1e-5 * batch(), run)


def test_activation_in_place_keeps_the_strides_of_an_axis_of_one():
    def run(model, x):
        y = F.relu_(model.norm(x.as_strided((3, 8, 1, 7), (56, 7, 2, 1)).requires_grad_()))
        strides, reader = y.stride(), y.sin()
        del y
        model.next_norm(reader)
        assert (reader.grad_fn._raw_saved_self.unpack_hook is not None) == model.norm._recomputes
        assert reader.grad_fn._saved_self.stride() == strides
        return reader.grad_fn._saved_self

    assert_same_bits(Net(), batch(), run)


def doubling(module, args, output):
    return 2 * output


CHANGES = {
    "hook on the norm": lambda m: m.norm.register_forward_hook(doubling),
    "backward hook": lambda m: m.middle.register_full_backward_hook(lambda *_: None),
    "new slope": lambda m: setattr(m.middle, "negative_slope", 0.5),
    "new activation": lambda m: setattr(m, "middle", nn.Tanh()),
    "activation of its own": lambda m: setattr(m.norm, "activation", nn.PReLU()),
    "activation that the kernels lack": lambda m: setattr(m.norm, "activation", nn.SiLU()),
    "in place": lambda m: setattr(m.norm, "inplace", True),
    "zero weight": lambda m: m.norm.weight.data.zero_(),
    "frozen": lambda m: m.eval().norm.requires_grad_(False),
    "float64": lambda m: m.norm.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_model_may_be_changed(change):
    def run(model, x):
        CHANGES[change](model)
        return gradients(model, model(x))

    assert_same_bits(Net(nn.LeakyReLU(0.2)), batch(), run)


def test_replay_needs_no_live_parameter_and_no_running_statistics():
    def run(model, x):
        y = model.eval()(x)
        for tensor in (*model.norm.state_dict().values(), model.middle.weight):
            tensor.data.zero_()
        return torch.autograd.grad(loss_of(y), model.b.weight)

    assert_same_bits(Net(nn.PReLU(), norm(activation=nn.PReLU())), batch(), run)


def test_slope_that_is_freed_before_the_next_norm():
    def run(model, x):
        y, storage = model.b(model.middle(model.norm(x))), model.middle.weight.untyped_storage()
        values = storage.clone()
        storage.resize_(0)
        y = model.next_norm(y)
        storage.resize_(values.nbytes()).copy_(values)
        return gradients(model, y)

    assert_same_bits(Net(nn.PReLU()), batch(), run)


def test_activation_whose_storage_was_emptied_is_computed_again():
    def run(model, x):
        activated = F.relu(model.norm(x))
        y = model.next_norm(model.b(activated))
        if model.norm._recomputes:  # otherwise backward still needs it
            activated.data.fill_(torch.nan).untyped_storage().resize_(0)
        return gradients(model, y)

    assert_same_bits(Net(), batch(), run)


def partial_backward_after(write, when):
    def run(model, x):
        hidden = model.a(x)
        activated = F.leaky_relu(model.norm(hidden))
        y, target = model.b(activated), {"input": hidden, "activation": activated}[write]
        del activated
        if when == "before the next norm":
            target.detach().zero_()
        y = model.next_norm(y)
        target.detach().zero_()
        return torch.autograd.grad(loss_of(y), model.b.weight)

    return run


def test_input_that_is_overwritten_before_the_next_norm_leaves_the_output_saved():
    assert_same_bits(Net(), batch(), partial_backward_after("input", "before the next norm"))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        ("input", "complexnorm cannot recompute"),
        ("activation", "complexnorm: one of the variables"),
    ],
)
def test_later_write_raises_by_name(write, message):
    model = cn.convert(Net(), example=(batch(),))
    with pytest.raises(RuntimeError, match=f"{message}.*modified by an inplace operation"):
        partial_backward_after(write, "after the next norm")(model, batch())


def test_second_derivative_notices_a_write_after_the_first():
    model, held = cn.convert(Net(), example=(batch(),)), []
    y = model(x := batch().requires_grad_(), lambda y: held.append(y) or y.sin())
    (gradient,) = torch.autograd.grad(loss_of(y), model.b.weight, create_graph=True)
    held[0].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(gradient.square().sum(), x)


def test_gradient_penalty_and_batched_gradients(replays):
    def run(model, x):
        y = model(x := x.clone().requires_grad_())
        directions = torch.randn(2, *y.shape)
        batched = torch.autograd.grad(y, x, directions, retain_graph=True, is_grads_batched=True)
        mapped = torch.vmap(lambda g: torch.autograd.grad(y, x, g, retain_graph=True))(directions)
        (gradient,) = torch.autograd.grad(loss_of(y), x, create_graph=True)
        return batched, mapped, gradients(model, gradient.square())

    assert_same_bits(Net(nn.GELU()), batch(), run)
    assert replays


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("segments", [2, 3, 4])
def test_checkpoint_that_cuts_anywhere(segments, reentrant):
    def run(model, x):
        with model[1].register_forward_hook(lambda *_: None):
            y = checkpoint_sequential(model, segments, x, use_reentrant=reentrant)
        return gradients(model, y), model.state_dict()

    layers = [layer for _ in range(3) for layer in (conv(), norm(), nn.PReLU(8))]
    assert_same_bits(nn.Sequential(*layers), batch().requires_grad_(), run)


def test_checkpoint_is_not_run_again_by_the_next_norm():
    model, calls = cn.convert(Net(nn.PReLU()), example=(batch(),)), []

    def middle(y):
        return checkpoint(lambda y: calls.append(y) or model.middle(y), y, use_reentrant=False)

    model(batch(), middle)
    assert len(calls) == 1


@pytest.mark.parametrize("watcher", ["dispatch mode", "checkpoint saving all", "subclass"])
def test_steps_aside_for_watchers(watcher, replays):
    model, x = cn.convert(Net(), example=(batch(),)), batch().requires_grad_()
    WATCHERS[watcher](model, x).sum().backward()
    assert not replays


def test_steps_aside_for_saved_tensor_hooks_and_forward_ad(replays):
    def run(model, x):
        with save_on_cpu():
            y = model(x)
        with forward_ad.dual_level():
            _, tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos())))
        results = gradients(model, y + tangent)
        assert not replays
        return results

    assert_same_bits(Net(), batch(), run)


@pytest.mark.parametrize(
    ("name", "value"), [("CAN_REPLACE_SAVED_TENSORS", False), ("is_capturing", lambda x: True)]
)
def test_steps_aside_for_graph_capture_and_a_torch_that_cannot(name, value, replays, monkeypatch):
    model = cn.convert(Net(), example=(batch(),))
    monkeypatch.setattr(release, name, value)
    model(batch()).sum().backward()
    assert not replays


@pytest.mark.parametrize("mode", [LoggingDispatchMode, torch.inference_mode])
def test_backward_alone_under_autocast_and_a_mode(mode):
    def run(model, x):
        loss = loss_of(model(x))
        with torch.autocast("cpu", torch.bfloat16), mode():
            return torch.autograd.grad(loss, model.b.weight)

    assert_same_bits(Net(nn.PReLU()), batch(), run)


@pytest.mark.integration
@pytest.mark.parametrize("from_the_start", [False, True])
def test_compiled_autograd(from_the_start):
    def run(model, x):
        torch.compiler.reset()
        with torch._dynamo.config.patch(compiled_autograd=from_the_start):
            loss = loss_of(model(x))
            compiler = torch.compile(backend="eager", fullgraph=from_the_start)
            with torch._dynamo.compiled_autograd._enable(compiler):
                loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_same_bits(Net(), batch(), run)


def test_tracers_see_the_model_as_written_while_a_forward_is_pending():
    torch.compiler.reset()
    model, x = cn.convert(Net(), example=(batch(),)).eval(), batch()
    pending = model(x)
    assert_equal(torch.compile(model, fullgraph=True, backend="eager")(x), pending)
    assert_equal(torch.export.export(model, (x,)).module()(x), pending)
    assert_equal(torch.fx.symbolic_trace(model, {"middle": None})(x), pending)
    torch.testing.assert_close(torch.vmap(model)(x[None])[0], pending)
