"""What every layer and drop-in does beside bad data, casts, tracers and the meta device."""

import copy
import pickle

import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.drop_ins import originals
from tests.drop_ins.originals import randomize, sample
from tests.support.every_layer import NAMES, OnComplex, every_layer


def statistics(model):
    return {name: buffer.clone() for name, buffer in model.named_buffers()}


@every_layer
def test_it_is_a_complex_norm(name):
    assert isinstance(OnComplex(name).layer, cn.ComplexNorm)


@every_layer
def test_bad_first_batches_leave_no_initial_value_in_a_cumulative_mean(name, backend):
    good = [0.01 * sample() for _ in range(3)]
    bad = [0.01 * sample() for _ in range(2)]
    bad[0][0, 1, 0, 0], bad[1][0, 2, 0, 0] = torch.nan, torch.inf
    found, expected = OnComplex(name), OnComplex(name)
    cn.update_bn(bad + good, found)
    cn.update_bn(good, expected)
    torch.testing.assert_close(statistics(found), statistics(expected), rtol=1e-6, atol=0)


@every_layer
def test_later_bad_batch_is_counted_and_spares_its_channel(name, backend):
    model, z = OnComplex(name, momentum=None), sample()
    model(z)
    expected = model.eval()(z)
    model.train()(z.index_fill(1, torch.tensor([1]), torch.nan))
    assert {int(buffer) for buffer in model.buffers() if buffer.ndim == 0} == {2}
    torch.testing.assert_close(model.eval()(z), expected)


def narrowed(tensor):
    if tensor.is_complex():
        return torch.view_as_complex(torch.view_as_real(tensor).half())
    return tensor.bfloat16() if tensor.is_floating_point() else tensor


def narrow_by_assigning_a_checkpoint(model):
    state = model.state_dict()
    state.update({name: narrowed(buffer) for name, buffer in model.named_buffers()})
    model.load_state_dict(state, assign=True)


def narrow_as_fsdp_does(model):
    for buffer in model.buffers():
        buffer.data = narrowed(buffer)


@every_layer
@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("narrow", [narrow_by_assigning_a_checkpoint, narrow_as_fsdp_does])
def test_statistics_that_became_16_bit_are_float32_before_they_move(name, narrow):
    model, z = OnComplex(name, momentum=1e-3), sample() + 10
    narrow(model)
    expected = OnComplex(name, momentum=1e-3)
    expected.load_state_dict(model.state_dict())
    with torch.inference_mode():
        for _ in range(3):
            model(z), expected(z)
    torch.testing.assert_close(statistics(model), statistics(expected), rtol=0, atol=0)
    model.load_state_dict(expected.state_dict())  # which an inference tensor would refuse


def test_compiled_layer_widens_its_statistics_too():
    model, z = OnComplex("native"), sample()
    expected = copy.deepcopy(model)
    narrow_as_fsdp_does(model)
    torch.compile(model, backend="aot_eager")(z), expected(z)
    torch.testing.assert_close(statistics(model), statistics(expected))


@every_layer
def test_statistics_set_to_none_mean_batch_statistics_in_eval(name):
    model, z = randomize(OnComplex(name)), sample()
    expected = model(z)
    for module in model.modules():
        for key, buffer in list(module.named_buffers(recurse=False)):
            if buffer.ndim:
                setattr(module, key, None)
    torch.testing.assert_close(model.eval()(z), expected)


@every_layer
def test_start_on_the_meta_device_by_reset(name):
    with torch.device("meta"):
        model = OnComplex(name)
    model.to_empty(device="cpu")
    torch.manual_seed(1)
    model.layer.reset_parameters()
    torch.manual_seed(1)
    torch.testing.assert_close(model.state_dict(), OnComplex(name).state_dict())


@every_layer
def test_start_on_the_meta_device_from_a_checkpoint_without_a_counter(name):
    source, z = randomize(OnComplex(name)), sample()
    state = {key: value.clone() for key, value in source.state_dict().items() if value.ndim}
    with torch.device("meta"):
        model = OnComplex(name)
    model.load_state_dict(state, strict=False, assign=True)
    torch.testing.assert_close((model(z), model.state_dict()), (source(z), source.state_dict()))


@pytest.fixture(params=[False, True], ids=["data", "swap"])
def _conversion_mode(request):
    torch.__future__.set_swap_module_params_on_conversion(request.param)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@every_layer
@pytest.mark.usefixtures("_conversion_mode")
def test_casts_keep_parameters_and_gradients(name):
    model = randomize(OnComplex(name))
    model(sample()).abs().sum().backward()
    before = [(p.detach().clone(), p.grad.clone()) for p in model.parameters()]
    model.to("cpu").double().float()
    torch.testing.assert_close([(p.detach(), p.grad) for p in model.parameters()], before)
    dtypes = {(p.dtype, p.grad.dtype) for p in model.half().parameters() if not p.is_complex()}
    assert dtypes == {(torch.float16, torch.float16)}


class Caller(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


class PairCaller(Caller):
    def forward(self, re, im):
        return self.layer(re, im)


@every_layer
@pytest.mark.parametrize("hooked", [False, True])
def test_fx_traces_a_model_that_holds_it(name, hooked):
    model, calls = randomize(OnComplex(name)), []
    with model.layer.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
        model(sample())
    caller = (PairCaller if len(calls[0]) == 2 else Caller)(model.layer)
    twin = copy.deepcopy(caller)
    if hooked and name != "cplxmodule":
        for each in (caller, twin):
            each.layer.register_forward_pre_hook(lambda _, xs: tuple(x * x for x in xs))
    traced = torch.fx.symbolic_trace(caller)
    if not hooked:
        assert [node.target for node in traced.graph.find_nodes(op="call_module")] == ["layer"]
    for training in (True, False):
        found, expected = (each.train(training)(*calls[0]) for each in (traced, twin))
        if name == "cplxmodule":
            found, expected = (found.real, found.imag), (expected.real, expected.imag)
        torch.testing.assert_close(found, expected)


class Doubling(cn.ComplexBatchNorm):
    def forward(self, x):
        return 2 * super().forward(x)


class OnPair(Caller):
    def forward(self, z):
        re, im = self.layer((z.real, z.imag))
        return re - im


@pytest.mark.parametrize("model", [Caller(Doubling(3)), OnPair(cn.ComplexBatchNorm(3))])
def test_fx_traces_a_subclass_and_a_pair_and_the_graph_can_be_pickled(model):
    z, traced = sample(), pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model)))
    torch.testing.assert_close(traced(z), model(z))


def test_fx_says_that_it_cannot_trace_the_layer_alone():
    with pytest.raises(torch.fx.proxy.TraceError, match="holds this layer"):
        torch.fx.symbolic_trace(cn.ComplexBatchNorm(3))


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("native")])
def test_bias_can_be_left_out(name):
    model, z = OnComplex(name, bias=False), sample()
    assert list(dict(model.layer.named_parameters())) == ["weight"]
    assert "bias=False" in repr(model)
    torch.testing.assert_close(model(z), OnComplex(name)(z))
    model.layer.reset_parameters()


@every_layer
def test_momentum_tensor_on_another_device_is_not_looked_at_in_eval(name):
    model, z = OnComplex(name).eval(), sample()
    expected = model(z)
    model.layer.momentum = torch.tensor(0.1, device="meta")
    assert torch.equal(model(z), expected)


@originals.every_library
def test_recipes_by_name_find_in_a_converted_layer_what_they_found_in_its_original(name):
    def found(model):
        return [
            path for path, module in model.named_modules() if "BatchNorm" in type(module).__name__
        ]

    converted = cn.convert(originals.original(name), strict=True)
    assert found(converted) == found(originals.original(name))
