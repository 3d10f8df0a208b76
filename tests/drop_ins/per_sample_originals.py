"""Other libraries' group, instance, layer and RMS norms, and one way to build and call them.

Those that are not installed are written here from their descriptions, and checked by recordings.
"""

import complextorch.nn
import pytest
import torch
from torch import nn

import complexnorm as cn

from . import stand_ins


class SpeechbrainLayer(nn.Module):
    def __init__(self, input_size, dim=-1, eps=1e-4, scale=True, center=True):
        super().__init__()
        self.num_complex_features = c = input_size // 2
        self.dim, self.eps, self.scale, self.center = dim, eps, scale, center
        for entry, value in {"rr": 0.5**0.5, "ii": 0.5**0.5, "ri": 0.0}.items():
            gamma = nn.Parameter(torch.full((c,), value)) if scale else None
            self.register_parameter(f"gamma_{entry}", gamma)
        self.register_parameter("beta", nn.Parameter(torch.zeros(2 * c)) if center else None)

    def forward(self, input):
        moved = input.movedim(self.dim, -1)
        x = moved.reshape(len(moved), -1, moved.shape[-1])
        re, im = (x - x.mean(1, keepdim=True) if self.center else x).chunk(2, -1)
        if self.scale:
            rr, ri, ii = (p.mean(1, keepdim=True) for p in (re * re, re * im, im * im))
            re, im = stand_ins.whiten(re, im, rr + self.eps, ri, ii + self.eps)
            re, im = (
                self.gamma_rr * re + self.gamma_ri * im,
                self.gamma_ri * re + self.gamma_ii * im,
            )
        y = torch.cat((re, im), -1) + (self.beta if self.center else 0)
        return y.reshape_as(moved).movedim(-1, self.dim)


class ComplexNNLayer(nn.Module):
    def __init__(self, num_features, eps=1e-5, elementwise_affine=False):
        super().__init__()
        self.real_norm = nn.LayerNorm(num_features, eps, elementwise_affine)
        self.imag_norm = nn.LayerNorm(num_features, eps, elementwise_affine)

    def forward(self, inp):
        return torch.complex(self.real_norm(inp.real), self.imag_norm(inp.imag))


class D2FormerInstance2d(nn.Module):
    def __init__(self, num_features, eps=1e-5, momentum=0.1, affine=False):
        super().__init__()
        self.in_r = nn.InstanceNorm2d(num_features, eps, momentum, affine)
        self.in_i = nn.InstanceNorm2d(num_features, eps, momentum, affine)

    def forward(self, x):
        return torch.stack((self.in_r(x[..., 0]), self.in_i(x[..., 1])), -1)


class IFairyRms(nn.Module):
    def __init__(self, hidden_size, eps=1e-6):
        super().__init__()
        self.weight_real = nn.Parameter(torch.ones(hidden_size))
        self.weight_imag = nn.Parameter(torch.ones(hidden_size))
        self.variance_epsilon = eps

    def forward(self, hidden_states_real, hidden_states_imag):
        re, im = hidden_states_real, hidden_states_imag
        scale = ((re * re + im * im).mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()
        return self.weight_real * re * scale, self.weight_imag * im * scale


# The original, the form of its input, and arguments that suit the complex shape SHAPE.
SHAPE = (3, 4, 5, 6)
PER_SAMPLE = {
    "complextorch_layer": (complextorch.nn.LayerNorm, "complex", {"normalized_shape": 6}),
    "complextorch_group": (
        complextorch.nn.GroupNorm,
        "complex",
        {"num_groups": 2, "num_channels": 4},
    ),
    "complextorch_rms": (complextorch.nn.RMSNorm, "complex", {"normalized_shape": [5, 6]}),
    "speechbrain_layer": (SpeechbrainLayer, "halves last", {"input_size": 8}),
    "complexnn_layer": (ComplexNNLayer, "complex", {"num_features": 6, "elementwise_affine": True}),
    "d2former_instance": (D2FormerInstance2d, "last", {"num_features": 4, "affine": True}),
    "ifairy_rms": (IFairyRms, "pair", {"hidden_size": 6}),
}
every_per_sample_library = pytest.mark.parametrize("name", PER_SAMPLE)


def original(name, **options):
    build, _, arguments = PER_SAMPLE[name]
    return build(**{**arguments, **options})


def drop_in(name, **options):
    return cn.compat.drop_in(name, **{**PER_SAMPLE[name][2], **options})
