"""The convolutions compute what torch's do with a complex dtype."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import complexnorm as cn
from tests.support import oracle
from tests.support.forms import (
    FORMS,
    as_leaf,
    channels_last,
    layout_of,
    map_parts,
    parts_of,
    to_complex,
    to_form,
)

KINDS = [f"Conv{kind}{rank}d" for kind in ("", "Transpose") for rank in (1, 2, 3)]
ORDINARY = {
    "plain": {},
    "strided": {"stride": 2, "padding": 1, "dilation": 2, "bias": False},
    "groups": {"groups": 2, "padding": "valid"},
    "same, uneven": {"kernel_size": 4, "padding": "same"},
    "reflect": {"padding": 2, "padding_mode": "reflect"},
    "replicate": {"kernel_size": 2, "padding": "same", "padding_mode": "replicate"},
    "circular": {"padding": 1, "padding_mode": "circular", "groups": 2},
    "one output": {"kernel_size": 5},
}
TRANSPOSED = {
    "plain": {},
    "strided": {"stride": 3, "padding": 1, "output_padding": 2, "dilation": 2, "bias": False},
    "groups": {"groups": 2, "stride": 2},
}
every_kind = pytest.mark.parametrize("kind", KINDS)
every_form = pytest.mark.parametrize("form", FORMS)
every_setting = pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param(kind, options, id=f"{kind} {name}")
        for kind in KINDS
        for name, options in (TRANSPOSED if "Transpose" in kind else ORDINARY).items()
    ],
)
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Complex modules")


def build(kind, form="complex", device="cpu", **options):
    """Ours, torch's in complex128 with the same state, and an input."""
    options = {"in_channels": 4, "out_channels": 6, "kernel_size": 3, **options}
    theirs = getattr(nn, kind)(**options, dtype=torch.complex64)
    ours = getattr(cn, f"Complex{kind}")(**options, device=device, layout=layout_of(form))
    ours.load_state_dict(theirs.state_dict())
    z = oracle.sample((2, options["in_channels"], *[5] * int(kind[-2])), device)
    return ours, theirs.to(torch.complex128), z


def assert_close(found, expected):
    """A sum of up to 250 float32 products, whose order is the backend's."""
    oracle.assert_close(found, expected, slack=4)


@pytest.fixture(autouse=True)
def _no_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@every_setting
@every_form
@pytest.mark.parametrize("order", [torch.clone, channels_last])
def test_values_gradients_and_memory_format(kind, options, form, order, device):
    ours, theirs, z = build(kind, form, device, **options)
    x, exact_z = as_leaf(map_parts(order, to_form(z, form))), as_leaf(z.cpu().to(torch.complex128))
    y, exact = ours(x), theirs(exact_z)
    assert_close(to_complex(y, form), exact)
    for part in parts_of(y):
        if form in ("complex", "last") or order is channels_last:
            part = part.movedim(1, -2 if form == "last" else -1)
        assert part.is_contiguous()

    g = oracle.sample(exact.shape, device, seed=1)
    torch.autograd.backward(y, parts_of(to_form(g, form)))
    exact.backward(g.cpu().to(exact.dtype))
    dx = tuple(part.grad for part in x) if form == "pair" else x.grad
    assert_close(to_complex(dx, form), exact_z.grad)
    for found, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(found.grad, torch.view_as_real(expected.grad))


@every_kind
@every_form
def test_gradcheck(kind, form):
    ours, _, z = build(
        kind, form, in_channels=2, out_channels=2, kernel_size=2, groups=len(form) % 2 + 1
    )
    x = parts_of(as_leaf(to_form(z[:1, :, :3].to(torch.complex128), form)))

    def run(weight, bias, *x):
        return torch.func.functional_call(ours, {"weight": weight, "bias": bias}, x)

    arguments = (*ours.double().parameters(), *x)
    assert torch.autograd.gradcheck(run, arguments, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, arguments, fast_mode=True)


@every_kind
@every_form
def test_unbatched_empty_and_conjugated_input(kind, form):
    ours, theirs, z = build(kind, form, groups=2)
    expected = theirs(z.to(torch.complex128))
    assert_close(to_complex(ours(to_form(z[0], form, channel_dim=0)), form, 0), expected[0])
    assert_close(ours(z.conj().clone().conj()), expected)
    empty = ours(as_leaf(to_form(z[:0], form)))
    assert to_complex(empty, form).shape == expected[:0].shape
    to_complex(empty, form).abs().sum().backward()
    assert not ours.weight.grad.any()


@every_kind
def test_it_starts_as_torchs_layer_does(kind):
    torch.manual_seed(1)
    theirs = getattr(nn, kind)(4, 6, 3, groups=2, dtype=torch.complex64)
    torch.manual_seed(1)
    ours = getattr(cn, f"Complex{kind}")(4, 6, 3, groups=2, dtype=torch.complex64)
    expected = {key: torch.view_as_real(value) for key, value in theirs.state_dict().items()}
    torch.testing.assert_close(dict(ours.state_dict()), expected)
    assert ours.extra_repr() == theirs.extra_repr()
    assert not isinstance(ours, cn.ComplexNorm)


@every_kind
@pytest.mark.parametrize("entries", [slice(None), 0], ids=["batched", "unbatched"])
def test_channels_last_data_is_not_copied_either_way(kind, entries):
    ours, _, z = build(kind)
    x, saved = as_leaf(channels_last(z)[entries]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = ours(x)
    (read,) = [tensor for tensor in saved if tensor.data_ptr() == x.data_ptr()]
    assert read.stride(0) == 2 * z[0].numel()  # or torch would not take it for channels-last
    assert torch.autograd.grad(y, x, y.detach())[0].stride() == x.stride()


@every_kind
@every_form
def test_real_forms_follow_autocast_and_complex_input_keeps_its_precision(kind, form, device):
    ours, theirs, z = build(kind, form, device)
    with torch.autocast(device.type, torch.bfloat16):
        y = ours(to_form(z, form))
    assert parts_of(y)[0].dtype == (z.dtype if form == "complex" else torch.bfloat16)
    storage = torch.float32 if form == "complex" else torch.bfloat16
    oracle.assert_close(to_complex(y, form), theirs(z.cpu().to(torch.complex128)), storage, 4)
    to_complex(y, form).abs().sum().backward()
    assert ours.weight.grad.dtype == torch.float32


@pytest.mark.parametrize("form", ["complex", "halves", "last"])
def test_output_size_is_taken_where_torch_takes_it(form):
    ours, theirs, z = build("ConvTranspose2d", form, stride=(3, 2), padding=1)
    x, z = to_form(z, form), z.to(torch.complex128)
    for size in [(13, 9), (15, 10), torch.Size([2, 6, 14, 10])]:
        assert_close(to_complex(ours(x, size), form), theirs(z, size))
        assert_close(to_complex(ours(z.real, z.imag, output_size=size), "pair"), theirs(z, size))
    like = to_form(theirs(z, (14, 10)), form)
    assert ours(x, output_size=like.shape).shape == like.shape
    for size in [(12, 9), (13, 11), (13,)]:
        with pytest.raises(ValueError, match="output_size must exceed"):
            ours(x, output_size=size)


def test_settings_that_are_changed_later_are_followed():
    ours, theirs, z = build("Conv2d")
    for layer in (ours, theirs):
        layer.dilation, layer.padding, layer.stride = 2, (2, 1), [2]
    assert_close(ours(z), theirs(z.to(torch.complex128)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda conv, z: conv(z.real), ValueError, "no layout"),
        (
            lambda conv, z: conv(z[:, :3]),
            ValueError,
            "in_channels=4 complex channels on axis 1, got 3",
        ),
        (lambda conv, z: conv(z[0, 0]), ValueError, "expected 3D or 4D"),
        (lambda conv, z: conv(z.real, z.imag[:1]), ValueError, "share shape"),
        (lambda conv, z: conv(z.real.long()), TypeError, "input must be"),
        (lambda conv, z: conv(z, (5, 5)), TypeError, "transposed"),
        (lambda conv, z: cn.ComplexConv2d(4, 4, 3, layout="first"), ValueError, "layout"),
        (lambda conv, z: cn.ComplexConv2d(4, 6, 3, groups=4), ValueError, "divisible"),
        (lambda conv, z: cn.ComplexConv2d(4, 6, 3, dtype=torch.int32), TypeError, "dtype"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    conv, _, z = build("Conv2d")
    with pytest.raises(error, match=message):
        call(conv, z)


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.channels_last_3d])
def test_casts_keep_the_state_real_and_take_any_memory_format(memory_format):
    model = nn.ModuleList([*(build(kind)[0] for kind in KINDS), cn.ComplexLayerNorm((2, 3, 4))])
    expected = {key: value.double() for key, value in model.state_dict().items()}
    model.to(torch.complex128, memory_format=memory_format)
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "constrain",
    [nn.utils.spectral_norm, parametrizations.spectral_norm, parametrizations.orthogonal],
)
def test_constraints_on_a_matrix_are_refused_as_the_weight_is_real(constrain):
    conv, _, z = build("Conv2d")
    with pytest.raises(ValueError, match="complex weight"):
        constrain(conv)(z)
    with pytest.raises(ValueError, match="complex weight|hooks"):
        cn.for_inference(conv)


def test_weight_norm_is_that_of_the_complex_weight():
    conv, theirs, z = build("Conv2d", bias=False)
    parametrizations.weight_norm(conv).parametrizations.weight.original0.data.fill_(1)
    theirs.weight.data /= theirs.weight.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
    assert_close(conv(z), theirs(z.to(torch.complex128)))


def test_copies_convert_and_fx_leave_it_as_it_is():
    conv, _, z = build("ConvTranspose1d")
    model = nn.Sequential(conv, cn.ComplexBatchNorm1d(6, inplace=True))
    expected = model(z)
    converted = cn.convert(copy.deepcopy(model), example=(z,), strict=True)
    assert type(converted[0]) is type(conv)
    for twin in (converted, pickle.loads(pickle.dumps(model)), torch.fx.symbolic_trace(model)):
        assert torch.equal(twin(z), expected)
    assert conv.to("meta")(z.to("meta")).shape == expected.shape


@pytest.mark.integration
@every_form
def test_compiled_and_exported(form):
    layers = [build(kind, form, groups=1 + i % 2) for i, kind in enumerate(KINDS)]

    class All(nn.ModuleList):
        def forward(self, inputs):
            return [layer(x) for layer, x in zip(self, inputs, strict=True)]

    model, inputs = All(each[0] for each in layers), [to_form(each[2], form) for each in layers]

    def results(run):
        outputs = run(inputs)
        loss = sum(to_complex(y, form).abs().square().mean() for y in outputs)
        return outputs, torch.autograd.grad(loss, list(model.parameters()))

    torch.compiler.reset()
    backend = "inductor" if form == "halves" else "aot_eager"
    expected = results(model)
    torch.testing.assert_close(
        results(torch.compile(model, fullgraph=True, backend=backend)), expected
    )
    torch.testing.assert_close(results(torch.export.export(model, (inputs,)).module()), expected)
