"""A converted module goes on computing its own function, whatever the model does later."""

import copy
import gc
import pickle
import types
import warnings
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import complexnorm as cn
from tests.drop_ins import stand_ins
from tests.drop_ins.originals import (
    assert_matches,
    assert_same_function,
    call,
    drop_in,
    every_layout,
    is_converted,
    original,
    randomize,
    sample,
)
from tests.support.watchers import needs_torchscript

pytestmark = pytest.mark.filterwarnings("error:.*runs its own forward")

CONFIG = types.SimpleNamespace(gain=1)
GAIN = 1


class Whitening(stand_ins.EspnetDcunet):
    """It reads something of every kind."""

    factor = 1

    def __init__(self):
        super().__init__(3, track_running_stats=True)
        self._is_on, self.gains, self.after = True, [1], nn.Sequential(nn.Identity())

    @property
    def level(self):
        return 1

    def scaled(self, y, gain=1, *, more=1):
        return y * gain * more

    def forward(self, x):
        y = self.after(self.scaled(super().forward(x))) if self._is_on else x * self.Wrr.sum()
        return (
            y
            * CONFIG.gain
            * GAIN
            * self.factor
            * self.gains[0]
            * self.level
            * getattr(self, "boost", 1)
        )


def twins(build=Whitening):
    truth = randomize(build())
    return cn.convert(copy.deepcopy(truth), strict=True), truth


def doubled(self, y, gain=1, *, more=1):
    return 2 * y


def on_instance(name, value):
    return lambda layer, patch: setattr(layer, name, value)


def on(owner, name, value):
    return lambda layer, patch: patch.setattr(owner, name, value)


# Each change, with the words of the warning.
CHANGES = {
    "private flag": (on_instance("_is_on", False), "its _is_on has changed"),
    "new attribute": (on_instance("boost", 2), "its boost"),
    "number to parameter": (
        lambda m, _: setattr(m, "boost", nn.Parameter(torch.ones(()))),
        "boost",
    ),
    "item of a list": (lambda m, _: m.gains.insert(0, 2), "its gains"),
    "class attribute": (on(Whitening, "factor", 2), "its factor"),
    "property": (on(Whitening, "level", property(lambda self: 2)), "its level"),
    "method": (on(Whitening, "scaled", doubled), "its scaled"),
    "method on the instance": (on_instance("scaled", lambda y: 2 * y), "its scaled"),
    "code": (on(Whitening.scaled, "__code__", doubled.__code__), r"scaled\.__code__"),
    "default": (on(Whitening.scaled, "__defaults__", (2,)), r"scaled\.__defaults__"),
    "keyword default": (lambda _, p: p.setitem(Whitening.scaled.__kwdefaults__, "more", 2), "more"),
    "forward of a base": (
        on(
            stand_ins.EspnetDcunet,
            "forward",
            lambda self, x: torch.complex(*self.on_axis_1(x.imag, x.real)),
        ),
        r"EspnetDcunet\.forward",
    ),
    "global": (lambda _, patch: patch.setitem(globals(), "GAIN", 2), "the global GAIN"),
    "config": (on(CONFIG, "gain", 2), r"SimpleNamespace\.gain"),
    "child": (lambda m, _: setattr(m, "after", nn.Tanh()), "its after is of another class"),
    "further child": (lambda m, _: m.after.append(nn.Tanh()), "list of modules"),
    "hook": (lambda m, _: m.after.register_forward_hook(lambda _, __, y: 2 * y), "has hooks"),
    "shape": (lambda m, _: setattr(m, "Wri", nn.Parameter(torch.zeros(1))), "its Wri"),
    "eps of zero": (on_instance("eps", 0.0), "its eps is no number"),
    "no momentum": (on_instance("momentum", None), "its momentum is no number"),
    "no tracking": (on_instance("track_running_stats", False), "its track_running_stats"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_own_forward_runs_after_a_change_with_one_warning_that_names_it(name, monkeypatch):
    change, words = CHANGES[name]
    layer, truth = twins()
    for each in (layer, truth):
        change(each, monkeypatch)
    with pytest.warns(UserWarning, match=words) as warned:
        for _ in range(2):
            assert_matches(layer(z := sample().requires_grad_()), truth(z))
    assert len(warned) == 1
    assert_matches(layer.state_dict(), truth.state_dict())
    assert not any(buffer.requires_grad for buffer in layer.buffers())


def test_variable_of_a_closure_is_guarded():
    gain = 1

    class Closed(stand_ins.Asteroid):
        def forward(self, x):
            return gain * super().forward(x)

    layer, truth = twins(lambda: Closed(3))
    gain = 2
    with pytest.warns(UserWarning, match="the variable gain"):
        assert_matches(layer(z := sample()), truth(z))


def test_kernels_return_with_the_setting_or_with_another_convert():
    layer, truth = twins()
    layer._is_on = False
    with pytest.warns(UserWarning, match="_is_on"):
        layer(sample())
    layer._is_on = True
    layer.momentum = truth.momentum = None
    assert_same_function(cn.convert(layer), truth, "espnet_dcunet")


@every_layout
def test_eps_and_momentum_are_live(name):
    layer, truth = twins(lambda: original(name))
    for module in (*layer.modules(), *truth.modules()):
        if "eps" in vars(module):
            module.eps, module.momentum = np.float64(0.3), 1
    assert_same_function(layer, truth, name)


def test_settings_of_a_split_layer_reach_both_halves_which_may_be_frozen_alone():
    layer, truth = twins(lambda: original("frcrn"))
    assert not hasattr(layer, "momentum")
    layer.momentum = truth.bn_re.momentum = truth.bn_im.momentum = 0.7
    assert_same_function(layer, truth, "frcrn")
    for model in (layer, truth):
        for child in model.train().children():
            child.eval()
    assert_same_function(layer, truth, "frcrn")


@pytest.mark.parametrize("how", ["prune", "parametrize"])
def test_computed_weight_keeps_the_kernels(how):
    layer, truth = twins()
    for each in (layer, truth):
        if how == "prune":
            prune.l1_unstructured(each, "Wrr", 1)
        else:
            parametrize.register_parametrization(each, "Wrr", nn.Softplus())
    assert_same_function(layer, truth, "espnet_dcunet")


class Cast(stand_ins.Frcrn):
    def forward(self, x):
        return super().forward(x.float())


class CastToWeight(stand_ins.Frcrn):
    def forward(self, x):
        return super().forward(x.to(self.bn_re.weight.dtype))


@pytest.mark.parametrize(
    ("build", "state", "data"),
    [
        (partial(Cast, 3), torch.float32, torch.bfloat16),
        (partial(Cast, 3), torch.float32, torch.float64),
        (partial(CastToWeight, 3), torch.float64, torch.float32),
        (partial(CastToWeight, 3), torch.float32, torch.float16),
        (partial(original, "frcrn"), torch.float32, torch.bfloat16),
        (partial(original, "dccrn"), torch.float32, torch.bfloat16),
        (partial(original, "dccrn", affine=False), torch.float32, torch.bfloat16),
        (partial(original, "dccrn", affine=False), torch.float64, torch.float32),
    ],
)
def test_output_has_the_precision_of_the_originals(build, state, data):
    layer, truth = (each.to(state).eval() for each in twins(build))
    x = torch.randn(4, 6 if isinstance(layer, stand_ins.Dccrn) else 3, 2, 5, 2).to(data)
    x = x[..., 0] if isinstance(layer, stand_ins.Dccrn) else x
    with torch.autocast("cpu", enabled=data == torch.bfloat16):
        assert_close(layer(x), truth(x))


def test_bias_may_be_written_to_before_backward():
    gradients, z = [], sample()
    for layer in twins():
        y = layer(z)
        layer.Br.detach().mul_(2)
        gradients += torch.autograd.grad(y, layer.Wrr, z)
    assert_matches(*gradients)


def test_input_that_the_original_makes_contiguous_may_be_overwritten():
    class Copying(stand_ins.Frcrn):
        def forward(self, x):
            return super().forward(x.contiguous())

    gradients, g = [], torch.randn(4, 3, 5, 2, 2)
    for layer in twins(partial(Copying, 3)):
        y = layer(x := g.square().mT.contiguous().mT)
        x.zero_()
        gradients += torch.autograd.grad(y, layer.bn_re.weight, g)
    assert_matches(*gradients)


def test_other_rank_or_size_runs_the_own_forward():
    layer, truth = twins()
    with pytest.warns(UserWarning, match="such a call, of 6 axes"):
        assert_matches(layer(z := sample((4, 3, 1, 2, 1, 2))), truth(z))
    with pytest.warns(UserWarning, match="axis 1 of its input has another size than 3"):
        assert_matches(layer.eval()(z := sample((4, 1, 5))), truth.eval()(z))


def test_five_axes_are_compared_if_the_example_has_them():
    layer, z = Whitening(), sample((2, 3, 2, 2, 2))
    truth = copy.deepcopy(layer)
    assert_matches(cn.convert(layer, example=(z,))(x=z), truth(z))


def test_output_has_the_strides_that_callers_rely_on():
    layer, _ = twins(lambda: original("frcrn"))
    assert layer(torch.randn(4, 3, 2, 5, 2).transpose(2, 3)).is_contiguous()
    layer, _ = twins(lambda: original("asteroid"))
    z = sample().contiguous(memory_format=torch.channels_last)
    assert layer(z).stride() == z.stride()


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_input_may_be_overwritten_if_the_original_allowed_it(training, checkpoints):
    def gradient(norm):
        def block(z):
            z = z * 1
            z += norm.train(training)(z)
            return z.square()

        leaf = start.clone().requires_grad_()
        y = checkpoint(block, leaf, use_reentrant=False) if checkpoints else block(leaf)
        return dict(zip("ab", torch.autograd.grad(y.abs().sum(), (leaf, norm.Wrr)), strict=True))

    start = sample()
    assert_matches(*map(gradient, twins()))


def test_options_exist_only_once_assigned_and_then_apply():
    layer, truth = twins()
    assert not any(hasattr(layer, name) for name in ("activation", "inplace", "use_global_stats"))
    layer.activation, layer.inplace, layer.use_global_stats = nn.LeakyReLU(0.5), True, True
    z = sample()
    expected = nn.functional.leaky_relu(torch.view_as_real(truth.eval()(z)), 0.5)
    assert layer(z) is z
    assert_matches(torch.view_as_real(z), expected)
    assert layer.num_batches_tracked == 0


def test_option_that_the_class_has_is_not_ours():
    class Owning(Whitening):
        inplace = False

    layer, truth = twins(Owning)
    layer.inplace, z = True, sample()
    assert_matches(layer(z), truth(z))


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda m: setattr(m, "activation", nn.ReLU()), "apply the activation"),
        (lambda m: setattr(m, "inplace", True), "work in place"),
        (lambda m: setattr(m, "use_global_stats", True), "follow use_global_stats"),
        (cn.convert_sync_batchnorm, "synchronise"),
        (nn.Module.half, "use 16-bit parameters"),
    ],
)
def test_miss_raises_where_the_own_forward_cannot_do_what_was_asked(ask, words):
    layer, _ = twins()
    ask(layer)
    layer._is_on = False
    with pytest.raises(ValueError, match=f"_is_on has changed, and .* cannot {words}"):
        layer(sample())


@every_layout
def test_update_bn_gives_the_mean_over_the_batches(name):
    layer, batches = cn.convert(original(name)), [sample() + k for k in range(3)]
    models = [nn.Sequential(each) for each in (layer, drop_in(name))]
    for model in models:
        model.forward = lambda z, norm=model[0]: call(norm, name, z)
        cn.update_bn(batches, model)
    assert_matches(*(dict(model.named_buffers()) for model in models))


@every_layout
def test_reset_gives_a_new_layers_state(name):
    layer = randomize(cn.convert(original(name)))
    torch.manual_seed(1)
    layer.reset_parameters()
    torch.manual_seed(1)
    assert_matches(layer.state_dict(), original(name).state_dict(), tolerance=1e-7)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copy_is_converted_and_keeps_its_options(duplicate):
    layer, truth = twins()
    layer.use_global_stats = True
    assert is_converted(twin := duplicate(layer))
    assert_matches(twin(z := sample()), truth.eval()(z))


def test_pickle_is_compared_again_when_it_is_opened(monkeypatch):
    layer, truth = twins()
    stored = pickle.dumps(layer)
    monkeypatch.setattr(Whitening, "scaled", doubled)
    with pytest.warns(UserWarning, match="its output differs"):
        assert_matches(pickle.loads(stored)(z := sample()), truth(z))


def test_copy_keeps_a_class_that_was_mixed_in_later():
    layer, truth = twins()

    class Halved(type(layer)):
        def forward(self, x):
            return super().forward(x) / 2

    layer.__class__ = Halved
    assert_matches(copy.deepcopy(layer)(z := sample()), truth(z) / 2)


def test_class_and_other_instances_stay_untouched():
    before = dict(vars(Whitening))
    twins()
    assert dict(vars(Whitening)).keys() - {"__slotnames__"} == before.keys() - {"__slotnames__"}
    assert Whitening.forward is before["forward"]
    assert b"complexnorm" not in pickle.dumps(Whitening())


def test_converted_model_is_freed_by_reference_counting():
    gc.disable()
    try:
        layer, _ = twins()
        layer(sample())
        references = [weakref.ref(layer), weakref.ref(layer.Wrr)]
        del layer
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("build", [Whitening, lambda: original("asteroid")])
def test_compiled_graph_calls_the_kernels_until_a_setting_changes(build):
    def backend(graph, _):
        has_kernels.append("complexnorm" in graph.code)
        return graph.forward

    (layer, truth), has_kernels = twins(build), []
    torch.compiler.reset()
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    assert_matches(compiled(z := sample()), truth(z))
    for module in (*layer.modules(), *truth.modules()):
        vars(module)["momentum"] = 1.5
    assert_matches(compiled(z), truth(z))
    assert has_kernels == [True, False]


def test_whitening_exports_with_our_op_and_a_split_layer_as_torchs_norms():
    for build, op in (
        (Whitening, "complexnorm.batch_norm"),
        (lambda: original("asteroid"), "aten.batch_norm"),
    ):
        program = torch.export.export(twins(build)[0].eval(), (sample(),))
        assert op in program.graph_module.code


def test_torch_func_takes_a_split_layer_in_training():
    def gradients(layer):
        def loss(parameters, buffers):
            return torch.func.functional_call(layer, (parameters, buffers), (z,)).abs().sum()

        return torch.func.grad(loss)(dict(layer.named_parameters()), dict(layer.named_buffers()))

    z = sample()
    assert_close(*map(gradients, twins(lambda: original("asteroid"))))


def test_fx_records_the_layer_and_runs_its_hooks_once():
    layer, truth = twins()
    for each in (layer, truth):
        each.register_forward_hook(lambda _, __, y: 2 * y)
    assert_matches(torch.fx.symbolic_trace(nn.Sequential(layer))(z := sample()), truth(z))


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.re, self.im = nn.BatchNorm2d(3), nn.BatchNorm2d(3)

    def forward(self, z):
        return torch.complex(self.re(z.real), self.im(z.imag))


@needs_torchscript
def test_script_takes_the_own_forward_unless_an_option_would_be_lost():
    layer, truth = twins(Scriptable)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        assert_matches(torch.jit.script(model := nn.Sequential(layer))(z := sample()), truth(z))
        assert model[0] is layer
        layer.activation = nn.ReLU()
        with pytest.raises(ValueError, match="cannot apply the activation"):
            torch.jit.script(layer)


def test_for_inference_follows_a_changed_setting():
    layer, truth = twins()
    layer.gains = truth.gains = [2]
    assert type(plain := cn.for_inference(layer)) is Whitening
    assert_matches(plain(z := sample()), truth.eval()(z))
