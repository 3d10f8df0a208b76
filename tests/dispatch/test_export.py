"""Models leave Python: through torch.export with our ops, and through ONNX without them."""

import copy

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.drop_ins import originals
from tests.support import oracle
from tests.support.forms import layout_of, map_parts, to_complex, to_form
from tests.support.per_sample_layers import build, every_per_sample_layer, sample

from .test_per_sample import assert_trains_as_defined

BATCH = torch.export.Dim("batch", min=2)


def our_ops_in(program):
    targets = (str(node.target) for node in program.graph.nodes)
    return {target for target in targets if target.startswith("complexnorm.")}


def test_export_without_kernels_holds_no_op_of_ours(reference):
    assert not our_ops_in(torch.export.export(cn.ComplexBatchNorm(3), (oracle.sample((4, 3)),)))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_exported_program_computes_differentiates_and_tracks(training, strict, device):
    norm = cn.ComplexBatchNorm(3, activation=nn.PReLU(), inplace=True, device=device)
    oracle.randomize(norm).train(training)
    example = oracle.sample((4, 3, 5), device)
    program = torch.export.export(
        copy.deepcopy(norm), (example,), dynamic_shapes=({0: BATCH},), strict=strict
    )
    assert our_ops_in(program) == {"complexnorm.batch_norm.default"}
    exported = program.module()
    x, g = (oracle.sample((7, 3, 5), device, seed=seed) for seed in (1, 2))
    exact, y = oracle.layer_output(norm, x.requires_grad_()), exported(x.clone())
    oracle.assert_close(y, exact)
    found = torch.autograd.grad(y, (x, exported.weight), g)
    for ours, truth in zip(found, torch.autograd.grad(exact, (x, norm.weight), g), strict=True):
        oracle.assert_close(ours, truth)
    norm(x.clone())
    torch.testing.assert_close(exported.running_cov, norm.running_cov)
    assert not training or exported.num_batches_tracked == 1


class RealInterface(nn.Module):
    """ONNX has no complex tensors, so a model takes and returns (re, im)."""

    def __init__(self, norm, form):
        super().__init__()
        self.norm, self.form = norm, form

    def forward(self, re, im):
        if self.form == "complex":
            y = self.norm(torch.complex(re, im))
            return y.real, y.imag
        if self.form == "pair":
            return self.norm((re * 1, im * 1))
        if self.form == "last":
            return self.norm(torch.stack((re, im), -1)).unbind(-1)
        return self.norm(torch.cat((re, im), 1)).chunk(2, 1)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("form", "inplace", "dynamo"),
    [
        ("halves", True, True),
        *(
            pytest.param(*case, marks=pytest.mark.integration)
            for case in [
                *((form, False, True) for form in ("complex", "pair", "last")),
                ("halves", True, False),
                ("pair", False, False),
            ]
        ),
    ],
)
def test_onnx_file_has_standard_operators_and_a_dynamic_batch(form, inplace, dynamo, tmp_path):
    norm = cn.ComplexBatchNorm2d(3, layout=layout_of(form), activation=nn.PReLU(3), inplace=inplace)
    oracle.randomize(norm).running_mean += 1000  # a plain matrix and offset would lose digits here
    model, path = RealInterface(norm, form).eval(), tmp_path / "model.onnx"
    dynamic = (
        {"dynamic_shapes": ({0: BATCH}, {0: BATCH})}
        if dynamo
        else {"dynamic_axes": {"re": {0: "batch"}, "im": {0: "batch"}}}
    )
    example = to_form(oracle.sample((4, 3, 5, 6)), "pair")
    torch.onnx.export(model, example, path, input_names=["re", "im"], dynamo=dynamo, **dynamic)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}

    z = oracle.sample((7, 3, 5, 6), seed=1) + (1000 + 1000j)
    inputs = dict(zip(("re", "im"), map_parts(torch.Tensor.numpy, to_form(z, "pair")), strict=True))
    outputs = onnxruntime.InferenceSession(path).run(None, inputs)
    y = to_complex(tuple(map(torch.from_numpy, outputs)), "pair")
    oracle.assert_close(y, oracle.layer_output(norm, z))


class Stage(nn.Module):
    """A convolution and another library's norm, on (re, im)."""

    def __init__(self, name):
        super().__init__()
        self.name, self.norm = name, originals.original(name, track_running_stats=True)
        self.re, self.im = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)

    def forward(self, re, im):
        re, im = self.re(re) - self.im(im), self.re(im) + self.im(re)
        if self.name == "dccrn":
            return self.norm(torch.cat((re, im), 1)).chunk(2, 1)
        if self.name == "frcrn":
            return self.norm(torch.stack((re, im), -1)).unbind(-1)
        return self.norm(re, im)


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("name", ["dccrn", "frcrn", "se_dcunet"])
def test_onnx_file_is_no_worse_after_convert(name, dynamo, tmp_path):
    truth, pair = Stage(name), to_form(oracle.sample((4, 3, 5, 6)), "pair")
    with torch.no_grad():
        truth(*pair)
    graphs = []
    for model in (truth, cn.convert(copy.deepcopy(truth), example=pair, strict=True)):
        path = tmp_path / "model.onnx"
        torch.onnx.export(model.eval(), pair, path, input_names=["re", "im"], dynamo=dynamo)
        graphs.append(onnx.shape_inference.infer_shapes(onnx.load(path)).graph)
    before, after = graphs
    assert len(after.node) <= 1.2 * len(before.node)
    dtypes = {value.type.tensor_type.elem_type for value in after.value_info}
    assert onnx.TensorProto.FLOAT in dtypes
    assert onnx.TensorProto.DOUBLE not in dtypes | {value.data_type for value in after.initializer}
    outputs = onnxruntime.InferenceSession(path).run(
        None, {"re": pair[0].numpy(), "im": pair[1].numpy()}
    )
    torch.testing.assert_close(tuple(map(torch.from_numpy, outputs)), tuple(truth(*pair)))


@pytest.mark.integration
@every_per_sample_layer
def test_exported_per_sample_norm_holds_only_torchs_operations(name):
    layer = build(name)
    program = torch.export.export(layer, (sample(name)[0],), dynamic_shapes=({0: BATCH},))
    assert not our_ops_in(program)
    assert_trains_as_defined(program.module(), layer, name, sample(name, batch=7)[0])


def test_exported_circular_batch_norm_is_not_taken_for_a_split_one():
    layer, z = oracle.randomize(cn.ComplexBatchNorm(3, circular=True)), oracle.sample((4, 3, 5))
    oracle.assert_close(torch.export.export(layer, (z,)).module()(z), oracle.layer_output(layer, z))


@pytest.mark.integration
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("dynamo", [True, False])
def test_per_sample_norms_in_onnx_have_standard_operators_and_any_batch(dynamo, plain, tmp_path):
    model = nn.Sequential(
        *(build(name, "last") for name in ("split group", "instance", "layer", "rms"))
    ).eval()
    dynamic = {"dynamic_shapes": ({0: BATCH},)} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    exported, path = cn.for_inference(model) if plain else model, tmp_path / "model.onnx"
    example = sample("group", "last")[1]
    torch.onnx.export(exported, (example,), path, input_names=["x"], dynamo=dynamo, **dynamic)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    x = sample("group", "last", batch=7)[1]
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    oracle.assert_close(torch.from_numpy(y), model(x), slack=4)
