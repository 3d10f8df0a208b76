"""torch.compile keeps the kernels, the results and the statistics."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import complexnorm as cn
from tests.support import oracle
from tests.support.forms import FORMS, as_leaf, layout_of, map_parts, parts_of, to_complex, to_form

pytestmark = pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def check_compiled_step(step, norm, z, form="complex"):
    """`step` computes norm(2 x). Returns the names of the ops that ran."""
    g = oracle.sample(z.shape, z.device, seed=1)
    twin = copy.deepcopy(norm)
    twin(to_form(2 * z, form))
    z = as_leaf(z)
    exact = oracle.layer_output(norm, 2 * z)
    expected = torch.autograd.grad(exact, (z, *norm.parameters()), g)

    x = as_leaf(to_form(z, form))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = step(x)
        inputs = (*parts_of(x), *norm.parameters())
        gradients = torch.autograd.grad(parts_of(y), inputs, parts_of(to_form(g, form)))
    dx, rest = gradients[: len(parts_of(x))], gradients[len(parts_of(x)) :]
    oracle.assert_close(to_complex(y, form), exact)
    for found, truth in zip(
        (to_complex(dx if form == "pair" else dx[0], form), *rest), expected, strict=True
    ):
        oracle.assert_close(found, truth)
    torch.testing.assert_close(norm.state_dict(), twin.state_dict())
    return {event.name for event in profile.events()}


def check_compiles_once_per_mode(norm, device, form, backend):
    step = torch.compile(
        lambda x: norm(map_parts(lambda part: 2 * part, x)),
        fullgraph=True,
        dynamic=True,
        backend=backend,
    )
    for training in (True, False):
        norm.train(training)
        ran = check_compiled_step(step, norm, oracle.sample((4, 3, 5, 7), device), form)
        assert {"complexnorm::forward", "complexnorm::backward"} <= ran
        with torch.compiler.set_stance("fail_on_recompile"):
            check_compiled_step(step, norm, oracle.sample((9, 3, 8, 11), device), form)


@pytest.mark.integration
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_fullgraph_with_dynamic_shapes(form, inplace, device):
    options = {"layout": layout_of(form), "inplace": inplace, "activation": nn.LeakyReLU(0.2)}
    norm = oracle.randomize(cn.ComplexBatchNorm2d(3, device=device, **options))
    check_compiles_once_per_mode(norm, device, form, "aot_eager")


@pytest.mark.integration
@pytest.mark.parametrize(("form", "inplace"), [("complex", True), ("halves", False)])
def test_inductor(form, inplace, device):
    options = {"layout": layout_of(form), "inplace": inplace, "activation": nn.PReLU()}
    norm = oracle.randomize(cn.ComplexBatchNorm2d(3, momentum=None, device=device, **options))
    check_compiles_once_per_mode(norm, device, form, "inductor")


@pytest.mark.integration
def test_inductor_with_a_transposed_input_and_no_parameters(device):
    norm = cn.ComplexBatchNorm(3, affine=False, track_running_stats=False, device=device)
    step = torch.compile(lambda x: norm(2 * x), fullgraph=True)
    check_compiled_step(step, norm, oracle.sample((5, 3, 4), device).transpose(0, 2))


@pytest.mark.integration
def test_reduce_overhead_trains_by_replaying_cuda_graphs(device):
    if device.type != "cuda":
        pytest.skip("only a GPU has graphs to replay")
    norm = cn.ComplexBatchNorm2d(3, layout="halves", activation=nn.PReLU(), device=device)
    oracle.randomize(norm)
    step = torch.compile(lambda x: norm(2 * x), fullgraph=True, mode="reduce-overhead")
    for seed in range(2, 6):  # the first step warms up, the second records, and the rest replay
        torch.compiler.cudagraph_mark_step_begin()
        z = oracle.sample((4, 3, 5, 7), device, seed=seed)
        ran = check_compiled_step(step, norm, z, "halves")
    # A replay launches the kernels without calling the ops.
    assert not ran & {"complexnorm::forward", "complexnorm::backward"}


def test_checkpointing_inside_compiled_code_updates_once(device):
    norm = cn.ComplexBatchNorm(3, device=device)
    step = torch.compile(
        lambda x: checkpoint(norm, 2 * x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    check_compiled_step(step, norm, oracle.sample((4, 3, 5), device))


def test_compiled_update_skips_a_channel_that_is_not_finite(device):
    norm, x = cn.ComplexBatchNorm(2, device=device), oracle.sample((8, 2), device)
    x[3, 1] = torch.inf
    torch.compile(norm, fullgraph=True, backend="aot_eager")(x)
    oracle.assert_close(norm.running_mean[0], 0.1 * oracle.moments(x)[0][0])
    assert norm.running_mean[1].eq(0).all()


@pytest.mark.integration
def test_compiled_func_grad(device):
    norm = oracle.randomize(cn.ComplexBatchNorm(3, track_running_stats=False, device=device))
    x = oracle.sample((6, 3), device)

    def gradient(layer):
        return torch.func.grad(lambda x: (layer(x).abs() ** 3).sum())

    found = torch.compile(gradient(norm), fullgraph=True, backend="aot_eager")(x)
    oracle.assert_close(found, gradient(lambda x: oracle.layer_output(norm, x))(x))


@pytest.mark.integration
def test_reference_compiles_too(device, reference):
    norm = oracle.randomize(cn.ComplexBatchNorm(3, layout="halves", device=device))
    step = torch.compile(lambda x: norm(2 * x), fullgraph=True, backend="aot_eager")
    ran = check_compiled_step(step, norm, oracle.sample((4, 3, 5), device), "halves")
    assert "complexnorm::forward" not in ran


def test_parametrised_weight_compiles(device):
    norm, x = cn.ComplexBatchNorm(3, device=device), oracle.sample((4, 3, 5), device)
    torch.nn.utils.parametrize.register_parametrization(norm, "weight", torch.nn.Tanh())
    compiled = torch.compile(norm, fullgraph=True, backend="aot_eager")
    oracle.assert_close(compiled(x), oracle.layer_output(norm, x))


def test_checkpointing_around_compiled_code_updates_once(device):
    norm = cn.ComplexBatchNorm(3, device=device)
    compiled = torch.compile(norm, fullgraph=True, backend="aot_eager")
    check_compiled_step(
        lambda x: checkpoint(compiled, 2 * x, use_reentrant=False),
        norm,
        oracle.sample((4, 3, 5), device),
    )


def test_function_compiles_with_dynamic_shapes(device):
    compiled = torch.compile(cn.ops.complex_batch_norm, backend="eager", dynamic=True)
    x = oracle.sample((4, 3), device)
    oracle.assert_close(compiled(x, None, None, training=True), oracle.batch_norm(x))


def test_refused_batch_leaves_compiled_layers_working(device):
    compiled = torch.compile(cn.ComplexBatchNorm1d(3, device=device), backend="eager", dynamic=True)
    with pytest.raises(ValueError, match="more than 1 value"):
        compiled(oracle.sample((1, 3), device))
    for channels in (3, 5):
        norm, x = (
            cn.ComplexBatchNorm1d(channels, device=device),
            oracle.sample((8, channels), device),
        )
        compiled = torch.compile(norm, backend="eager", dynamic=True)
        oracle.assert_close(compiled(x), oracle.layer_output(norm, x))


@pytest.mark.integration
def test_inductors_cpp_wrapper(device):
    norm = cn.ComplexBatchNorm(3, layout="halves", activation=nn.PReLU(), device=device)
    step = torch.compile(lambda x: norm(2 * x), fullgraph=True, options={"cpp_wrapper": True})
    check_compiled_step(step, oracle.randomize(norm), oracle.sample((4, 3, 5), device), "halves")
