"""The drop-ins for group, instance, layer and RMS norms, built by name or by `convert`."""

import copy
import io

import complextorch.nn
import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.support.state import assert_state_equal, snapshot
from tests.support.watchers import LoggingDispatchMode

from .originals import assert_matches, assert_same_function, call, is_converted, randomize, sample
from .per_sample_originals import SHAPE, drop_in, every_per_sample_library, original


def runs_on_the_kernels(run):
    with LoggingDispatchMode() as mode:
        run()
    return torch.ops.complexnorm._normalize.default in mode.ops


@every_per_sample_library
def test_it_starts_as_its_original_and_checkpoints_go_both_ways(name, backend):
    ours, theirs = drop_in(name), original(name)
    assert isinstance(ours, cn.ComplexNorm)
    assert_matches(ours.state_dict(), theirs.state_dict())
    for source, target in ((theirs, ours), (ours, theirs)):
        target.load_state_dict(randomize(source).state_dict())
        assert_same_function(ours, theirs, name, SHAPE)
    ours.reset_parameters()
    assert_matches(ours.state_dict(), original(name).state_dict())


OPTIONS = [
    ("complextorch_layer", {"normalized_shape": [5, 6], "eps": 0.1}),
    ("complextorch_layer", {"elementwise_affine": False}),
    ("complextorch_group", {"affine": False, "num_groups": 4}),
    ("complextorch_rms", {"elementwise_affine": False}),
    ("speechbrain_layer", {"center": False}),
    ("speechbrain_layer", {"scale": False}),
    ("complexnn_layer", {"elementwise_affine": False}),
    ("complexnn_layer", {"num_features": (5, 6)}),
    ("d2former_instance", {"affine": False}),
    ("ifairy_rms", {"eps": 0.5}),
]


@pytest.mark.parametrize(
    ("name", "options"), [*OPTIONS, *{n: (n, {}) for n, _ in OPTIONS}.values()], ids=str
)
def test_every_option_is_built_converted_and_made_plain(name, options):
    theirs, ours = randomize(original(name, **options)), drop_in(name, **options)
    ours.load_state_dict(theirs.state_dict())
    model = nn.Sequential(copy.deepcopy(theirs))
    parameters = list(model.parameters())
    (converted,) = cn.convert(model, strict=True)
    assert is_converted(converted)
    assert list(map(id, converted.parameters())) == list(map(id, parameters))
    for layer in (ours, converted):
        assert_same_function(layer, theirs, name, SHAPE)
        z = sample(SHAPE)
        assert_matches(call(cn.for_inference(layer), name, z), call(theirs, name, z))


@every_per_sample_library
def test_it_runs_on_the_kernels_compiles_and_pickles(name):
    torch.compiler.reset()
    layer, z = randomize(drop_in(name)), sample(SHAPE)
    assert runs_on_the_kernels(lambda: call(layer, name, z))
    torch.save(layer, file := io.BytesIO())
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    twin.compile(backend="aot_eager", fullgraph=True)
    assert_same_function(twin, layer, name, SHAPE)


@pytest.mark.parametrize("shape", [(3, 8), (3, 1, 8), (1, 8)])
def test_speechbrain_gives_its_bias_for_one_value_in_each_set(shape, backend):
    layer = randomize(drop_in("speechbrain_layer"))
    assert torch.equal(layer(torch.randn(shape)), layer.beta.expand(shape))


def test_ifairy_keeps_its_name_for_eps_and_survives_float16():
    layer, parts = drop_in("ifairy_rms").half(), 300 * torch.randn(2, 5, 6).half()
    assert torch.stack(layer(*parts)).float().square().sum(0).mean().item() == pytest.approx(
        1, 1e-2
    )
    layer.variance_epsilon = 1e12
    assert torch.stack(layer(*parts)).abs().max() < 1e-2


@every_per_sample_library
def test_activation_is_applied_or_in_a_layer_norm_refused(name):
    layer, z = drop_in(name), sample(SHAPE)
    expected = torch.view_as_complex(torch.view_as_real(call(layer, name, z)).relu())
    if name in ("complextorch_group", "speechbrain_layer", "d2former_instance"):
        layer.activation = nn.ReLU()
        assert_matches(call(layer, name, z), expected)
    else:
        with pytest.raises(ValueError, match="takes no activation"):
            layer.activation = nn.ReLU()


def stacked(axis):
    return lambda f, g, x: torch.stack((f(x.select(axis, 0)), g(x.select(axis, 1))), axis)


# How the two norms are applied, and how (re, im) becomes the argument.
STYLES = {
    "complex": (lambda f, g, x: torch.complex(f(x.real), g(x.imag)), torch.complex),
    "swapped": (lambda f, g, x: torch.complex(g(x.real), f(x.imag)), torch.complex),
    "last": (stacked(-1), lambda *parts: torch.stack(parts, -1)),
    "axis 1": (stacked(1), lambda *parts: torch.stack(parts, 1)),
    "axis 2": (stacked(2), lambda *parts: torch.stack(parts, 2)),
}
REAL_NORMS = {
    "layer": lambda: nn.LayerNorm(6, bias=False),
    "group": lambda: nn.GroupNorm(2, 4),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
}


class TwoNorms(nn.Module):
    def __init__(self, make, apply):
        super().__init__()
        self.first, self.second, self.how = make(), make(), apply

    def forward(self, x):
        return self.how(self.first, self.second, x)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("kind", REAL_NORMS)
def test_convert_finds_two_real_norms_by_what_they_do(kind, style):
    apply, join = STYLES[style]
    theirs = randomize(TwoNorms(REAL_NORMS[kind], apply))
    x = join(*torch.randn(2, *SHAPE))
    ours = cn.convert(copy.deepcopy(theirs), example=(x,))
    assert isinstance(ours, cn.ComplexNorm)
    assert runs_on_the_kernels(lambda: ours(x))
    assert_matches(ours(x), theirs(x))
    assert ours(x).is_contiguous()


class Doubling(nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (TwoNorms(lambda: Doubling(6), STYLES["complex"][0]), "output differs"),
        (
            TwoNorms(lambda: nn.InstanceNorm2d(4, track_running_stats=True), STYLES["last"][0]),
            "running_mean differs",
        ),
        (TwoNorms(REAL_NORMS["layer"], lambda f, g, x: g(f(x))), "output differs"),
    ],
)
def test_two_real_norms_that_compute_something_else_are_left_alone(layer, reason, capsys):
    assert not is_converted(cn.convert(layer, strict=True, verbose=True))
    assert reason in capsys.readouterr().out


def test_real_networks_hold_nothing_that_resembles_a_complex_norm(capsys):
    model = nn.Sequential(
        nn.LayerNorm(4),
        nn.RMSNorm(4),
        nn.GroupNorm(2, 4, affine=False),
        nn.TransformerEncoderLayer(4, 2),
    )
    cn.convert(model, verbose=True)
    assert "found no complex norm" in capsys.readouterr().out


def hook(layer):
    layer.in_i.register_forward_hook(lambda module, arguments, y: 2 * y)


def reconfigure(layer):
    layer.in_r.eps = 0.5


def replace(layer):
    layer.in_i = nn.Identity()


@pytest.mark.parametrize("change", [hook, reconfigure, replace])
def test_changed_child_is_called(change):
    ours, theirs = drop_in("d2former_instance"), original("d2former_instance")
    change(ours), change(theirs)
    assert_same_function(ours, theirs, "d2former_instance", SHAPE)


def test_unusual_input_gets_the_childrens_own_result_or_error():
    ours, theirs = drop_in("d2former_instance"), original("d2former_instance")
    assert_matches(ours(x := torch.randn(4, 5, 6, 2)), theirs(x))
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        ours(torch.randn(3, 4, 1, 1, 2))


def test_two_layer_norms_of_two_arguments_may_get_different_shapes():
    class QueryAndKey(nn.Module):
        def __init__(self):
            super().__init__()
            self.re, self.im = nn.LayerNorm(6), nn.LayerNorm(6)

        def forward(self, q, k):
            return self.re(q), self.im(k)

    theirs, arguments = randomize(QueryAndKey()), (torch.randn(2, 6), torch.randn(5, 6))
    with pytest.warns(UserWarning, match="no rule takes such arguments"):
        torch.testing.assert_close(
            cn.convert(copy.deepcopy(theirs))(*arguments), theirs(*arguments)
        )


@pytest.mark.parametrize(
    ("theirs", "ours", "name"),
    [
        (complextorch.nn.LayerNorm(2), cn.ComplexLayerNorm(2), "complextorch_layer"),
        (complextorch.nn.RMSNorm(5), cn.ComplexRMSNorm(5), "complextorch_rms"),
        (complextorch.nn.GroupNorm(2, 4), cn.ComplexGroupNorm(2, 4), "complextorch_group"),
    ],
)
def test_another_librarys_checkpoint_names_its_drop_in(theirs, ours, name):
    state = snapshot(ours)
    with pytest.raises(RuntimeError, match=name):
        ours.load_state_dict(theirs.state_dict(), strict=False)
    assert_state_equal(ours, state)
