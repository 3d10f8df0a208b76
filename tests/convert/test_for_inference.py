"""for_inference gives eval mode's results, from a model that needs nothing of ours."""

import copy

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.drop_ins import originals
from tests.drop_ins.originals import assert_matches
from tests.support import oracle
from tests.support.every_layer import NAMES, OnComplex, every_layer
from tests.support.forms import FORMS, layout_of, to_complex, to_form
from tests.support.processes import run_python
from tests.support.state import assert_state_equal, snapshot
from tests.support.watchers import needs_torchscript

from . import networks, split_layers

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"
)


def trained(name, **options):
    model = originals.randomize(OnComplex(name, **options))
    model(originals.sample())
    return model


def has_nothing_of_ours(model):
    return not any(isinstance(module, cn.ComplexNorm) for module in model.modules())


@every_layer
@pytest.mark.parametrize(
    "options", [{}, {"track_running_stats": False}, {"affine": False}], ids=str
)
def test_copy_matches_eval_mode_and_the_model_is_unchanged(name, options):
    if name == "speechbrain" and "affine" in options:
        options = {"scale": False}
    model = trained(name, **options)
    state, plain = snapshot(model), cn.for_inference(model)
    assert model.training
    assert not any(m.training for m in plain.modules())
    assert_state_equal(model, state)
    assert has_nothing_of_ours(plain)
    for z in (originals.sample(), originals.sample().cdouble()):
        assert_matches(plain(z), model.eval()(z))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("channel_dim", [1, -1])
@pytest.mark.parametrize("activation", [None, nn.ReLU(inplace=True), nn.PReLU(3)], ids=str)
def test_native_layer_takes_every_form_rank_and_dtype(form, channel_dim, activation):
    layer = cn.ComplexBatchNorm(
        3, layout=layout_of(form), channel_dim=channel_dim, activation=activation
    )
    oracle.randomize(layer)
    if isinstance(activation, nn.PReLU):
        nn.init.uniform_(activation.weight)
    plain = cn.for_inference(layer.eval())
    for shape in ((5, 3), (2, 3, 4, 3)):
        z = originals.sample(shape)
        assert_matches(plain(input=z), layer(z))
        for dtype, tolerance in ((torch.float32, 2e-5), (torch.float16, 2e-3)):
            if form != "complex" or dtype == torch.float32:
                x = to_form(z, form, dtype, channel_dim % z.ndim)
                for found, expected in zip(plain(x), layer(x), strict=True):
                    assert_matches(found, expected, tolerance)


def test_layer_without_state_serves_any_device():
    layer, z = cn.ComplexBatchNorm(3, affine=False, track_running_stats=False), originals.sample()
    assert_matches((plain := cn.for_inference(layer))(z), layer(z))
    assert plain(z.to("meta")).is_meta


def test_mean_is_subtracted_first():
    layer, z = cn.ComplexBatchNorm(3, momentum=1.0), originals.sample() + 1e5
    layer(z)
    assert_matches(cn.for_inference(layer)(z), layer.eval()(z))


@pytest.mark.parametrize("form", split_layers.FORMS)
def test_split_layers_of_other_forms(form):
    truth = originals.randomize(split_layers.Split("named", form)).eval()
    plain, z = cn.for_inference(cn.convert(copy.deepcopy(truth))), originals.sample()
    assert_matches(*(split_layers.on_complex(m, form, z) for m in (plain, truth)))


@pytest.mark.parametrize("style", networks.STYLES)
def test_model_that_was_converted_with_an_example(style):
    (model, truth), x = networks.converted_pair(style), networks.sample(style)
    plain = cn.for_inference(model)
    assert_matches(plain(x), truth.eval()(x))
    assert not any(map(originals.is_converted, plain.modules()))
    assert has_nothing_of_ours(plain)


def test_hooks_are_not_lost_in_silence():
    model = nn.Sequential(cn.ComplexBatchNorm(3))
    model[0].register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="cannot keep the hooks or the own forward of 0"):
        cn.for_inference(model)


class AllLayers(nn.Module):
    """Side by side, between real tensors, with and without running statistics."""

    def __init__(self, forms):
        super().__init__()
        self.layers, self.forms = nn.ModuleList(), []
        for name in NAMES:
            native = name not in originals.ORIGINALS
            for form in (
                forms if native else {originals.ORIGINALS[name][1]} & {*forms, "halves last"}
            ):
                for tracks in (
                    (True, False) if name in ("native", "torchcvnn", "frcrn") else (True,)
                ):
                    options = (
                        {"layout": layout_of(form), "activation": nn.PReLU(3)} if native else {}
                    )
                    self.layers.append(trained(name, track_running_stats=tracks, **options).layer)
                    self.forms.append(form if native or form != "pair" else "two arguments")

    def forward(self, re, im):
        return torch.stack(
            [
                self.run(layer, form, re, im)
                for layer, form in zip(self.layers, self.forms, strict=True)
            ]
        )

    def run(self, layer, form, re, im):
        if form == "complex":
            return torch.view_as_real(layer(torch.complex(re, im)))
        if form == "last":
            return layer(torch.stack((re, im), -1))
        if form == "halves":
            re, im = layer(torch.cat((re, im), 1)).chunk(2, 1)
        elif form == "halves last":
            re, im = layer(torch.cat((re, im), 1).transpose(1, 3)).transpose(1, 3).chunk(2, 1)
        else:
            re, im = layer((re, im)) if form == "pair" else layer(re, im)
        return torch.stack((re, im), -1)


def parts(batch=4):
    return tuple(torch.randn(2, batch, 3, 2, 5))


def assert_each_matches(found, model, inputs):
    for index, expected in enumerate(model.eval()(*inputs)):
        assert_matches(torch.as_tensor(found[index]), expected)


@pytest.mark.integration
def test_traced_and_exported_copies_run_without_complexnorm(tmp_path):
    model, inputs = AllLayers(FORMS), parts(7)
    plain, batch = cn.for_inference(model), {0: torch.export.Dim("batch", min=2)}
    torch.save(torch.fx.symbolic_trace(plain), tmp_path / "traced.pt")
    program = torch.export.export(plain, parts(), dynamic_shapes=(batch, batch))
    torch.export.save(program, tmp_path / "program.pt2")
    torch.save(inputs, tmp_path / "inputs.pt")
    run_python(f"""
        import os, sys, torch
        sys.modules["complexnorm"] = None
        os.chdir({str(tmp_path)!r})
        models = [torch.load("traced.pt", weights_only=False)]
        models.append(torch.export.load("program.pt2").module())
        torch.save([model(*torch.load("inputs.pt")) for model in models], "outputs.pt")
    """)
    for found in torch.load(tmp_path / "outputs.pt"):
        assert_each_matches(found, model, inputs)


both_exporters = pytest.mark.parametrize(
    "dynamo", [True, pytest.param(False, marks=needs_torchscript)]
)


@pytest.mark.integration
@both_exporters
def test_onnx(dynamo, tmp_path):
    model, inputs = AllLayers([f for f in FORMS if dynamo or f != "complex"]), parts()
    file = tmp_path / "model.onnx"
    torch.onnx.export(
        cn.for_inference(model), parts(), file, input_names=["re", "im"], dynamo=dynamo
    )
    feed = {"re": inputs[0].numpy(), "im": inputs[1].numpy()}
    assert_each_matches(onnxruntime.InferenceSession(file).run(None, feed)[0], model, inputs)


@pytest.mark.integration
@both_exporters
def test_onnx_graphs_are_small(dynamo, tmp_path):
    def nodes(layer, x):
        torch.onnx.export(
            cn.for_inference(layer), (x,), file := tmp_path / "layer.onnx", dynamo=dynamo
        )
        return [node.op_type for node in onnx.load(file).graph.node]

    assert len(nodes(trained("native", layout="halves").layer, torch.randn(4, 6, 2, 5))) <= 7
    assert (
        nodes(trained("frcrn").layer, torch.randn(4, 3, 2, 5, 2)).count("BatchNormalization") == 2
    )


@needs_torchscript
@pytest.mark.parametrize(
    ("name", "form", "options"),
    [
        ("native", "halves", {"layout": "halves", "activation": nn.PReLU(3)}),
        ("native", "complex", {"track_running_stats": False, "activation": nn.ReLU()}),
        ("dccrn", "halves", {}),
        ("frcrn", "last", {}),
        ("asteroid", "complex", {"affine": False}),
    ],
)
def test_scripted(name, form, options):
    layer, x = trained(name, **options).layer.eval(), to_form(originals.sample(), form)
    scripted = torch.jit.script(cn.for_inference(nn.Sequential(layer)))
    assert_matches(to_complex(scripted(x), form), to_complex(layer(x), form))
