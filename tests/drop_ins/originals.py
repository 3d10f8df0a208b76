"""Each library's original, and one way to build, call and compare any of them."""

import complextorch.nn
import cplxmodule.nn
import pytest
import torch
import torchcvnn.nn
from complexPyTorch import complexLayers

import complexnorm as cn
from tests.support.forms import to_form

from . import stand_ins
from .per_sample_originals import PER_SAMPLE

# The original for four axes, and the form of its input.
ORIGINALS = {
    "se_dcunet": (stand_ins.SeDcunet, "pair"),
    "dccrn": (stand_ins.Dccrn, "halves"),
    "espnet_dcunet": (stand_ins.EspnetDcunet, "complex"),
    "complexpytorch": (complexLayers.ComplexBatchNorm2d, "complex"),
    "torchcvnn": (torchcvnn.nn.BatchNorm2d, "complex"),
    "cplxmodule": (cplxmodule.nn.CplxBatchNorm2d, "Cplx"),
    "complextorch": (complextorch.nn.BatchNorm2d, "complex"),
    "speechbrain": (stand_ins.Speechbrain, "halves last"),
    "asteroid": (stand_ins.Asteroid, "complex"),
    "frcrn": (stand_ins.Frcrn, "last"),
    "pheepa_dcunet": (stand_ins.Pheepa, "last"),
    "complexnn": (stand_ins.ComplexNN, "complex"),
    "complexpytorch_naive": (complexLayers.NaiveComplexBatchNorm2d, "complex"),
    "complextorch_naive": (complextorch.nn.NaiveBatchNorm2d, "complex"),
}
every_library = pytest.mark.parametrize("name", ORIGINALS)
# One of each way to store state.
LAYOUTS = ["se_dcunet", "complexpytorch", "torchcvnn", "cplxmodule", "speechbrain", "frcrn"]
every_layout = pytest.mark.parametrize("name", LAYOUTS)


def _arguments(name, channels, options):
    if name == "speechbrain":
        return {"input_size": 2 * channels, **options}
    return {"num_features": channels * (2 if name == "dccrn" else 1), **options}


def original(name, channels=3, **options):
    return ORIGINALS[name][0](**_arguments(name, channels, options))


def drop_in(name, channels=3, **options):
    return cn.compat.drop_in(name, **_arguments(name, channels, options))


def is_converted(module):
    """Whether its class is a subclass of the same name, as `convert` makes one."""
    return any(base.__name__ == type(module).__name__ for base in type(module).__mro__[1:])


def sample(shape=(4, 3, 2, 5)):
    u, v = torch.randn(2, *shape)
    return torch.complex(2 * u + 1, u + v - 0.5)


def call(layer, name, z, dtype=None):
    """Pass complex (N, C, ...) in the library's form, with parts of `dtype`, and bring it back."""
    form = (ORIGINALS | PER_SAMPLE)[name][1]
    if form == "complex":
        output = layer(to_form(z, form, dtype))
        parts = output.real, output.imag
    elif form == "Cplx":
        output = layer(cplxmodule.Cplx(*to_form(z, "pair", dtype)))
        assert isinstance(output, cplxmodule.Cplx)
        parts = output.real, output.imag
    elif form == "pair":
        parts = layer(*to_form(z, form, dtype))
    elif form == "last":
        parts = layer(to_form(z, form, dtype)).unbind(-1)
    elif form == "halves":
        parts = layer(to_form(z, form, dtype)).chunk(2, 1)
    else:
        x = to_form(z, "halves", dtype).movedim(1, -1).contiguous()
        parts = layer(x).movedim(-1, 1).chunk(2, 1)
    assert dtype in (None, parts[0].dtype)
    return torch.complex(*(part.to(z.real.dtype) for part in parts))


def randomize(layer):
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return layer


def state_of(layer):
    return {key: tensor.clone() for key, tensor in layer.state_dict().items()}


def step(layer, name, z, grad_output):
    """All that one forward and backward give."""
    layer.zero_grad()
    z = z.clone().requires_grad_()
    output = call(layer, name, z)
    output.backward(grad_output)
    gradients = {f"grad/{key}": parameter.grad for key, parameter in layer.named_parameters()}
    return {"output": output.detach(), "grad_input": z.grad, **gradients}


def assert_matches(found, expected, tolerance=2e-5):
    """Each array to `tolerance` of its largest value, which float32 originals hold to 6e-6."""
    if isinstance(expected, torch.Tensor):
        found, expected = {"value": found}, {"value": expected}
    assert list(found) == list(expected)
    for key, value in expected.items():
        assert (found[key].shape, found[key].dtype) == (value.shape, value.dtype), key
        assert (found[key] - value).abs().max() <= tolerance * value.abs().max(), key


def assert_same_function(layer, truth, name, shape=(4, 3, 2, 5)):
    """Through two training steps and one in eval, starting from the state that they have."""
    for _ in range(2):
        z, grad_output = sample(shape), sample(shape)
        assert_matches(step(layer, name, z, grad_output), step(truth, name, z, grad_output))
    assert_matches(layer.state_dict(), truth.state_dict())
    assert_matches(call(layer.eval(), name, z), call(truth.eval(), name, z))
