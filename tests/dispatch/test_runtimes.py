"""Exported norms hold no float64, and are right in float32 on the usual runtimes."""

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.support import oracle
from tests.support.every_layer import NAMES, OnComplex
from tests.support.forms import to_form
from tests.support.hard_cases import hard_cases

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"
)

SHAPE = (8, 4, 512)
HARD = {name: z for name, z in hard_cases(big=False) if z.shape == SHAPE and z.isfinite().all()}
ORDINARY = {
    f"mean {mean:g}, scale {scale:g}": (oracle.sample(SHAPE) + mean * (1 - 0.7j)) * scale
    for mean in (0, 1e2, 1e5)
    for scale in (1e-20, 1e-3, 1, 1e10, 1e30)
}
NORMS = {
    "batch": lambda **o: cn.ComplexBatchNorm(4, track_running_stats=False, **o),
    "group": lambda **o: cn.ComplexGroupNorm(2, 4, **o),
    "split group": lambda **o: cn.ComplexGroupNorm(4, 4, whiten=False, **o),
    "instance": lambda **o: cn.ComplexInstanceNorm1d(4, **o),
    "circular instance": lambda **o: cn.ComplexInstanceNorm1d(4, circular=True, **o),
    "layer": lambda **o: cn.ComplexLayerNorm(512, **o),
    "rms": lambda **o: cn.ComplexRMSNorm(512, **o),
}
every_norm = pytest.mark.parametrize("name", NORMS)
both_exporters = pytest.mark.parametrize("dynamo", [True, False])


def check_accuracy(run, norm):
    """This is what docs/deploying.md promises. The truth is the layer's own in float64."""
    for cases, share_of_largest in ((HARD, 0.1), (ORDINARY, 1e-5)):
        for name, z in cases.items():
            exact = torch.view_as_real(norm(z.to(torch.complex128))).detach()
            error = (torch.as_tensor(run(to_form(z, "last"))) - exact).abs().max()
            assert error <= share_of_largest * exact.abs().max() + 1e-30, name


def float64_in(path):
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    names = [each.name for each in graph.initializer if each.data_type == onnx.TensorProto.DOUBLE]
    values = (*graph.value_info, *graph.output)
    return names + [
        v.name for v in values if v.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE
    ]


def export(model, x, folder, dynamo=True):
    torch.onnx.export(model, (x,), path := folder / "model.onnx", input_names=["x"], dynamo=dynamo)
    assert not float64_in(path)
    return path


@every_norm
def test_the_plain_copy_is_accurate_in_float32(name):
    norm, x = NORMS[name](layout="last"), torch.randn(*SHAPE, 2)
    plain = cn.for_inference(norm)
    check_accuracy(plain, norm)
    values = [node.meta.get("val") for node in torch.export.export(plain, (x,)).graph.nodes]
    dtypes = {value.dtype for value in values if isinstance(value, torch.Tensor)}
    assert dtypes - {torch.int64} == {torch.float32}


@pytest.mark.integration
@both_exporters
def test_onnx_runtime_is_accurate_in_float32(dynamo, tmp_path):
    norm = NORMS["group"](layout="last").eval()
    session = onnxruntime.InferenceSession(export(norm, torch.randn(*SHAPE, 2), tmp_path, dynamo))
    check_accuracy(lambda x: session.run(None, {"x": x.numpy()})[0], norm)


@pytest.mark.integration
@both_exporters
@pytest.mark.parametrize("training", [False, True])
def test_wide_layers_leave_no_float64_in_an_onnx_file(training, dynamo, tmp_path):
    """The exporter folds constants of up to 8192 numbers, which limits a batch norm alone."""
    layers = (
        cn.ComplexBatchNorm(2048, layout="halves"),
        cn.ComplexLayerNorm((2048, 3), layout="halves"),
    )
    model, x = nn.Sequential(*layers), torch.randn(3, 4096, 3)
    oracle.randomize(layers[0])
    session = onnxruntime.InferenceSession(export(model.train(training), x, tmp_path, dynamo))
    if not training:
        oracle.assert_close(
            torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), model(x), slack=4
        )


class EveryLayer(nn.ModuleList):
    def forward(self, x):
        return [torch.view_as_real(layer(torch.view_as_complex(x))) for layer in self]


@pytest.mark.slow
@pytest.mark.parametrize("has_statistics", [False, True])
def test_no_drop_in_leaves_float64_in_an_onnx_file(has_statistics, tmp_path):
    names = [name for name in NAMES if name != "cplxmodule"]  # whose objects work only eagerly
    model = EveryLayer(OnComplex(name, track_running_stats=has_statistics) for name in names)
    export(model.eval(), torch.randn(4, 3, 5, 6, 2), tmp_path)


@pytest.mark.slow
@both_exporters
@every_norm
def test_openvino_is_accurate_in_float32(name, dynamo, tmp_path):
    import openvino

    norm = NORMS[name](layout="last").eval()
    path = export(norm, torch.randn(*SHAPE, 2), tmp_path, dynamo)
    # On some processors it would otherwise choose bfloat16.
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    check_accuracy(lambda x: compiled(x.numpy())[0], norm)


@pytest.mark.slow
def test_core_ml_has_every_operator():
    import coremltools

    layers = [make(layout="last") for make in NORMS.values()]
    layers += [cn.ComplexBatchNorm(4, layout="last", activation=cn.ModReLU(4))]
    layers += [cn.ComplexConv1d(4, 4, 3, layout="last")]
    x = to_form(oracle.sample(SHAPE), "last")
    traced = torch.jit.trace(cn.for_inference(nn.Sequential(*layers)), x)
    inputs = [coremltools.TensorType(shape=x.shape)]
    program = coremltools.convert(traced, inputs=inputs, convert_to="milinternal")
    assert program.functions["main"].outputs[0].shape == (8, 4, 510, 2)
