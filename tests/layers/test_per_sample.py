"""The modules of group, instance, layer and RMS norm behave as their namesakes in torch do."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import complexnorm as cn
from complexnorm import ops
from tests.support import oracle
from tests.support.forms import FORMS, layout_of, map_parts, to_complex, to_form
from tests.support.per_sample_layers import LAYERS, build, every_per_sample_layer, exact, sample
from tests.support.state import assert_state_equal, snapshot
from tests.support.watchers import needs_torchscript


@every_per_sample_layer
@pytest.mark.parametrize("form", FORMS)
def test_layer_computes_its_definition_in_either_mode(name, form, device, backend):
    layer, (z, x) = build(name, form, device=device), sample(name, form, device=device)
    assert isinstance(layer, cn.ComplexNorm)
    assert not list(layer.buffers())
    for training in (True, False):
        y = to_complex(layer.train(training)(x), form, LAYERS[name][1].dim)
        oracle.assert_close(y, exact(name, layer, z))


@pytest.mark.parametrize(
    ("layer", "state"),
    [
        (cn.ComplexGroupNorm(2, 6), {"weight": (6, 2, 2), "bias": (6, 2)}),
        (cn.ComplexGroupNorm(2, 6, whiten=False, bias=False), {"weight": (6, 2)}),
        (cn.ComplexGroupNorm(2, 6, whiten=False, circular=True), {"weight": (6,), "bias": (6, 2)}),
        (cn.ComplexInstanceNorm(6, affine=True), {"weight": (6, 2, 2), "bias": (6, 2)}),
        (cn.ComplexLayerNorm((6, 500)), {"weight": (6, 500, 2, 2), "bias": (6, 500, 2)}),
        (cn.ComplexLayerNorm(500, bias=False, circular=True), {"weight": (500,)}),
        (cn.ComplexRMSNorm(500), {"weight": (500,)}),
        (
            cn.ComplexBatchNorm(6, circular=True, track_running_stats=False),
            {"weight": (6,), "bias": (6, 2)},
        ),
    ],
    ids=str,
)
def test_new_layer_has_the_documented_state_and_gives_unit_power(layer, state):
    assert {name: value.shape for name, value in layer.state_dict().items()} == state
    assert layer.state_dict()._metadata[""]["version"] == 2
    assert layer(oracle.sample((2, 6, 500))).abs().square().mean().item() == pytest.approx(1, 1e-4)


def test_layers_without_affine_have_no_state():
    layers = nn.Sequential(
        cn.ComplexInstanceNorm1d(3),
        cn.ComplexGroupNorm(1, 3, affine=False),
        cn.ComplexLayerNorm(9, elementwise_affine=False),
        cn.ComplexRMSNorm(9, elementwise_affine=False),
    )
    assert not layers.state_dict()
    assert layers(oracle.sample((2, 3, 9))).isfinite().all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_instance_norm_takes_one_entry_without_a_batch_axis(axes, form):
    kind = getattr(cn, f"ComplexInstanceNorm{axes}d")
    layer = kind(3, affine=True, layout=layout_of(form), activation=nn.PReLU(3))
    x = to_form(oracle.sample((1, 3, *[4] * axes)), form)
    for each in (layer, cn.for_inference(layer)):
        alone = each(map_parts(lambda part: part[0], x))
        torch.testing.assert_close(alone, map_parts(lambda part: part[0], layer(x)))
    with pytest.raises(ValueError, match=f"expected {axes + 1}D or {axes + 2}D complex input"):
        layer(map_parts(lambda part: part[None], x))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("channel_dim", [2, -1])
def test_group_norm_takes_channels_on_another_axis(channel_dim, form, backend):
    layer, (z, _) = build("split group", form, channel_dim=channel_dim), sample("split group")
    x = to_form(z.movedim(1, channel_dim), form, channel_dim=channel_dim)
    for each in (layer, cn.for_inference(layer)):
        y = to_complex(each(x), form, channel_dim).movedim(channel_dim, 1)
        oracle.assert_close(y, exact("split group", layer, z))


Z = torch.ones(2, 4, 3, dtype=torch.complex64)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: cn.ComplexGroupNorm(3, 4), ValueError, "num_groups must divide the 4.*got 3"),
        (lambda: cn.ComplexGroupNorm(0, 4), ValueError, "num_groups must be at least 1"),
        (lambda: cn.ComplexGroupNorm(2.0, 4), TypeError, "num_groups must be an int"),
        (lambda: cn.ComplexGroupNorm(2, 4, eps=0), ValueError, "eps must be positive"),
        (lambda: cn.ComplexGroupNorm(2, 4, channel_dim=0), ValueError, "batch's axis"),
        (
            lambda: cn.ComplexGroupNorm(2, 4, channel_dim=-3)(Z[:1, :].expand(4, 4, 3)),
            ValueError,
            "batch's axis",
        ),
        (lambda: cn.ComplexGroupNorm(2, 4, activation=nn.PReLU(2)), ValueError, "1 or 4 slopes"),
        (lambda: cn.ComplexGroupNorm(2, 4, dtype=torch.int32), TypeError, "dtype must be"),
        (lambda: cn.ComplexGroupNorm(2, 6)(Z), ValueError, "6 complex channels on axis 1, got 4"),
        (lambda: cn.ComplexGroupNorm(2, 4, layout="halves")(Z.real), ValueError, "a size of 8"),
        (lambda: cn.ComplexGroupNorm(2, 4)(Z[0, :, 0]), ValueError, "a batch and a channel axis"),
        (lambda: cn.ComplexGroupNorm(2, 4)(Z.real), ValueError, "no layout"),
        (lambda: cn.ComplexGroupNorm(4, 4)(Z[:1, :, :1]), ValueError, "more than 1 value"),
        (lambda: cn.ComplexInstanceNorm(4)(Z[:, :, :1]), ValueError, "more than 1 spatial"),
        (lambda: cn.ComplexInstanceNorm(4, layout="first"), ValueError, "layout must be"),
        (lambda: cn.ComplexInstanceNorm(4, track_running_stats=True), TypeError, "track_running"),
        (lambda: cn.ComplexLayerNorm(()), ValueError, "at least one axis"),
        (lambda: cn.ComplexLayerNorm((4, 0)), ValueError, "normalized_shape must be at least 1"),
        (lambda: cn.ComplexRMSNorm("4"), TypeError, "normalized_shape must be an int"),
        (lambda: cn.ComplexRMSNorm(4, eps=None), TypeError, "eps must be a positive number"),
        (lambda: cn.ComplexLayerNorm(4)(Z), ValueError, r"axes \(4,\).*got shape \(2, 4, 3\)"),
        (lambda: cn.ComplexLayerNorm((1, 2, 4, 3))(Z), ValueError, "must end in the axes"),
        (lambda: cn.ComplexRMSNorm((4, 3), layout="halves")(Z.real), ValueError, r"axes \(8, 3\)"),
        (lambda: cn.ComplexInstanceNorm1d(3)(Z[0]), ValueError, r"axis 0, got 4 in shape \(4, 3\)"),
        (lambda: cn.ComplexLayerNorm(3)(Z.to_sparse()), TypeError, "must be dense"),
        (lambda: ops.complex_rms_norm(Z, (4, 3), torch.ones(4, 3, 3)), ValueError, r"\(4, 3, 3\)"),
        (lambda: cn.for_inference(cn.ComplexLayerNorm((3, 4)))(Z), ValueError, "must end in"),
        (lambda: cn.for_inference(cn.ComplexGroupNorm(2, 2))(Z), ValueError, "2 complex channels"),
        (lambda: cn.for_inference(cn.ComplexInstanceNorm3d(4))(Z), ValueError, "4D or 5D"),
        (lambda: ops.complex_group_norm(Z, 3), ValueError, "num_groups must divide"),
        (lambda: ops.complex_group_norm(Z, 2, torch.ones(2)), ValueError, "weight must have shape"),
        (lambda: ops.complex_group_norm(Z, 2, None, torch.ones(4)), ValueError, "bias must have"),
        (lambda: ops.complex_layer_norm(Z, 3, torch.ones(4, 2)), ValueError, "weight must have"),
        (lambda: ops.complex_layer_norm(Z, (4, 3), torch.ones(3, 4)), ValueError, "weight must"),
        (lambda: ops.complex_layer_norm(Z, (4, 3), None, 1.0), TypeError, "bias must be a dense"),
        (lambda: ops.complex_rms_norm(Z, 3, Z[0]), ValueError, "a complex weight must have"),
    ],
)
def test_bad_argument_is_named(attempt, error, message, backend):
    with pytest.raises(error, match=message):
        attempt()


@every_per_sample_layer
def test_state_stays_real_and_serves_input_of_any_dtype(name):
    layer, (z, _) = build(name, dtype=torch.complex128), sample(name)
    assert {p.dtype for p in layer.parameters()} <= {torch.float64}
    for dtype in (torch.bfloat16, torch.float32):
        y = layer.to(dtype)(z.cdouble())
        oracle.assert_close(y, exact(name, layer, z), torch.float64)


@every_per_sample_layer
def test_start_on_the_meta_device(name):
    layer = LAYERS[name][0](device="meta")
    z, _ = sample(name)
    assert layer(z.to("meta")).shape == z.shape
    for module in layer.to_empty(device="cpu").modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert_state_equal(layer, LAYERS[name][0]().state_dict())


@every_per_sample_layer
def test_copies_pickles_and_fx_graphs_compute_the_same(name):
    model, (z, _) = nn.Sequential(build(name)), sample(name)
    traced = torch.fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.find_nodes(op="call_module")] == ["0"]
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), traced):
        assert torch.equal(other(z), model(z))


@pytest.mark.parametrize("name", ["group", "circular layer"])
def test_parametrised_weight_is_used(name):
    layer, (z, _) = build(name), sample(name)
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
    oracle.assert_close(layer(z), exact(name, layer, z))


def test_tools_for_batch_statistics_leave_these_layers_alone():
    model = nn.Sequential(*map(build, LAYERS))
    state, kinds = snapshot(model), list(map(type, model))
    cn.update_bn([sample("group")[0]], cn.convert_sync_batchnorm(model))
    assert list(map(type, cn.convert(model, strict=True))) == kinds
    assert_state_equal(model, state)


def test_own_checkpoint_loads_even_if_its_shapes_could_be_another_librarys():
    layer = cn.ComplexRMSNorm((2, 2, 5))
    layer.load_state_dict({"weight": torch.full((2, 2, 5), 3.0)})
    assert layer.weight.eq(3).all()


def test_normalized_shape_may_be_any_sequence_of_integers():
    for shape in (range(3, 5), np.array([3, 4]), torch.Size([3, 4])):
        assert cn.ComplexLayerNorm(shape).normalized_shape == (3, 4)


def test_repr_shows_what_was_chosen():
    layer = cn.ComplexGroupNorm(2, 4, bias=False, circular=True)
    assert (
        repr(layer) == "ComplexGroupNorm(2, 4, eps=1e-05, affine=True, circular=True, bias=False)"
    )
    assert repr(cn.ComplexRMSNorm(4)) == "ComplexRMSNorm((4,), eps=1e-05, elementwise_affine=True)"


@pytest.mark.parametrize("whiten", [True, False])
@pytest.mark.parametrize("inplace", [False, True])
def test_circular_batch_norm_keeps_the_whole_covariance_and_uses_its_trace(
    whiten, inplace, device, backend
):
    layer = cn.ComplexBatchNorm(
        3, momentum=1.0, whiten=whiten, circular=True, inplace=inplace, device=device
    )
    oracle.randomize(layer)
    z, g = (oracle.sample((4, 3, 20), device, seed=seed) for seed in (0, 1))
    for training in (True, False):
        wanted = z.requires_grad_(), layer.weight, layer.bias
        y, expected = layer.train(training)(z.clone()), oracle.layer_output(layer, z)
        oracle.assert_close(y, expected)
        for found, value in zip(
            *(torch.autograd.grad(t, wanted, g) for t in (y, expected)), strict=True
        ):
            oracle.assert_close(found, value, slack=4 * math.sqrt(80))  # sums of 80 terms
    oracle.assert_close(layer.running_cov, oracle.moments(z, correction=1)[1])
    oracle.assert_close(cn.for_inference(layer)(z), expected)
    layer.running_mean = layer.running_cov = None
    oracle.assert_close(cn.for_inference(layer)(z), oracle.layer_output(layer, z))


@pytest.mark.parametrize(
    ("layer", "name", "value"),
    [
        (cn.ComplexLayerNorm(4), "activation", torch.nn.ReLU()),
        (cn.ComplexRMSNorm(4), "inplace", True),
        (cn.ComplexGroupNorm(2, 4), "inplace", True),
    ],
)
def test_option_of_another_kind_of_norm_is_refused_and_not_ignored(layer, name, value):
    with pytest.raises(ValueError, match=name):
        setattr(layer, name, value)


def test_subclass_may_use_such_a_name_itself():
    class Activated(cn.ComplexLayerNorm):
        def forward(self, x):
            return self.activation(super().forward(x))

    layer = Activated(4, layout="last")
    layer.activation = torch.nn.ReLU()
    assert layer(torch.randn(3, 4, 2)).min() == 0


def test_rows_give_a_contiguous_output_even_if_the_parts_were_moved_last():
    x = torch.randn(5, 2, 3, 4).movedim(1, -1)
    assert cn.ComplexLayerNorm(4, layout="last")(x).is_contiguous()


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_trace_restores_the_shape_even_if_flat_rows_happened_to_have_it():
    traced = torch.jit.trace(cn.ComplexLayerNorm((1, 4)), torch.randn(1, 1, 4, dtype=torch.cfloat))
    assert traced(torch.randn(5, 1, 4, dtype=torch.cfloat)).shape == (5, 1, 4)
