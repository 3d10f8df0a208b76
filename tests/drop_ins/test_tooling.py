"""Drop-ins under torch's tools and ours."""

import copy
import pickle

import onnxruntime
import pytest
import safetensors.torch
import torch
from cplxmodule import Cplx
from torch import nn

import complexnorm as cn

from .originals import (
    LAYOUTS,
    assert_matches,
    assert_same_function,
    call,
    drop_in,
    every_layout,
    every_library,
    original,
    randomize,
    sample,
    state_of,
    step,
)


def trained(name, **options):
    layer = randomize(drop_in(name, **options))
    call(layer, name, sample())
    return layer


def assert_compiles(name, compiler, **options):
    torch.compiler.reset()
    layer = trained(name, **options)
    truth = copy.deepcopy(layer)
    layer.compile(fullgraph=True, backend=compiler)
    assert_same_function(layer, truth, name)


@pytest.mark.integration
@every_layout
def test_compiles_to_one_graph(name):
    assert_compiles(name, "aot_eager", momentum=None)


@pytest.mark.slow
@every_layout
def test_compiles_with_inductor(name):
    assert_compiles(name, "inductor")


@pytest.mark.integration
def test_inductor_updates_a_complex_running_mean():
    assert_compiles("complexpytorch", "inductor")


def test_compiled_graph_has_no_op_of_ours_write_to_a_complex_tensor():
    """Inductor could not compile that."""
    means = []

    def look(graph, inputs):
        for node in graph.graph.nodes:
            means.extend(node.args[1] if "_update" in str(node.target) else ())
        return graph

    torch.compiler.reset()
    torch.compile(drop_in("complexpytorch"), fullgraph=True, backend=look)(sample())
    assert [mean.meta["example_value"].dtype for mean in means] == [torch.float32]


def test_converted_split_layer_compiles_to_one_graph():
    layer, truth = cn.convert(original("asteroid"), strict=True), original("asteroid")
    layer.compile(fullgraph=True, backend="aot_eager")
    assert_same_function(layer, truth, "asteroid")


class OnParts(nn.Module):
    """ONNX has no complex inputs or outputs."""

    def __init__(self, name):
        super().__init__()
        self.name, self.layer = name, trained(name)

    def forward(self, re, im):
        if self.name == "se_dcunet":
            return self.layer(re, im)
        if self.name == "frcrn":
            return self.layer(torch.stack((re, im), -1)).unbind(-1)
        if self.name == "dccrn":
            return self.layer(torch.cat((re, im), 1)).chunk(2, 1)
        if self.name == "speechbrain":
            return self.layer(torch.cat((re, im), 1).movedim(1, 3)).movedim(3, 1).chunk(2, 1)
        output = self.layer(Cplx(re, im) if self.name == "cplxmodule" else torch.complex(re, im))
        return output.real, output.imag


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "dynamo"),
    [(name, True) for name in LAYOUTS]
    + [(name, False) for name in ("se_dcunet", "dccrn", "cplxmodule", "speechbrain", "frcrn")],
)
def test_onnx_runtime_gives_the_same_output(name, dynamo, tmp_path):
    model, path = OnParts(name).eval(), tmp_path / "model.onnx"
    torch.onnx.export(
        model, tuple(torch.randn(2, 4, 3, 2, 5)), path, input_names=["re", "im"], dynamo=dynamo
    )
    re, im = torch.randn(2, 4, 3, 2, 5)
    outputs = onnxruntime.InferenceSession(path).run(None, {"re": re.numpy(), "im": im.numpy()})
    for found, expected in zip(outputs, model(re, im), strict=True):
        assert_matches(torch.from_numpy(found), expected)


@every_layout
def test_exported_program_trains_like_the_drop_in(name):
    model, parts = OnParts(name), tuple(torch.randn(2, 4, 3, 2, 5))
    exported = torch.export.export(copy.deepcopy(model), parts).module()
    assert_matches(torch.stack(exported(*parts)), torch.stack(model(*parts)))
    assert_matches(
        dict(sorted(exported.state_dict().items())), dict(sorted(model.state_dict().items()))
    )


@every_library
def test_pickled_drop_in_goes_on(name):
    layer = cn.convert(randomize(original(name)), strict=True)
    assert_same_function(pickle.loads(pickle.dumps(layer)), layer, name)


@pytest.mark.parametrize("name", ["se_dcunet", "frcrn"])
def test_state_shares_no_storage_so_safetensors_takes_it(name):
    state = trained(name).state_dict()
    loaded = safetensors.torch.load(safetensors.torch.save(state))
    assert_matches({key: loaded[key] for key in state}, state, tolerance=0)


@every_layout
def test_update_bn_leaves_the_plain_mean_over_the_batches(name):
    layer, batches = trained(name).eval(), [sample() + k for k in range(3)]
    truth = original(name)
    truth.load_state_dict(layer.state_dict())
    for k, z in enumerate(batches):
        for module in truth.modules():
            module.momentum = 1 / (k + 1)
        call(truth, name, z)

    model = nn.Sequential(layer).eval()
    model.forward = lambda z: call(layer, name, z)
    cn.update_bn(batches, model)
    assert (layer.momentum, layer.training) == (0.1, False)
    assert_matches(call(layer, name, z), call(truth.eval(), name, z))


@every_layout
def test_statistics_move_in_inference_mode(name):
    layer, z = trained(name), sample()
    truth = copy.deepcopy(layer)
    with torch.inference_mode():
        call(layer, name, z)
    call(truth, name, z)
    assert_same_function(layer, truth, name)


@every_layout
def test_torch_func_is_right_in_eval_and_refuses_to_update(name):
    layer, z, grad_output = trained(name), sample(), sample()
    before = state_of(layer)

    def gradient():
        return torch.func.vjp(lambda z: call(layer, name, z), z)[1](grad_output)[0]

    with pytest.raises(RuntimeError, match="cannot update running statistics"):
        gradient()
    assert_matches(layer.state_dict(), before, tolerance=0)
    layer.eval()
    assert_matches(gradient(), step(layer, name, z, grad_output)["grad_input"])


@every_layout
def test_overflowing_channel_keeps_its_statistics(name):
    layer, z = trained(name), sample()
    before, broken = call(layer.eval(), name, z), z.clone()
    broken[0, 1] = torch.inf
    call(layer.train(), name, broken)
    unchanged = (call(layer.eval(), name, z) == before).movedim(1, 0).flatten(1).all(1)
    assert unchanged.tolist() == [False, True, False]


@every_layout
def test_use_global_stats_freezes_a_drop_in(name):
    layer = trained(name)
    truth = copy.deepcopy(layer).eval()
    layer.train().use_global_stats = True
    assert_matches(call(layer, name, z := sample()), call(truth, name, z))
    torch.testing.assert_close(layer.state_dict(), truth.state_dict(), rtol=0, atol=0)
