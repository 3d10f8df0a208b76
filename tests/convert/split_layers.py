"""Two real batch norms, held and called in the ways that people write them."""

import torch
from torch import nn


def _stacked(axis):
    return lambda re, im: torch.stack((re, im), axis), lambda x: x.unbind(axis)


# How each joins the parts, and splits them.
FORMS = {
    **{f"axis {axis}": _stacked(axis) for axis in range(3)},
    "list": (lambda re, im: [re, im], tuple),
    "tuple": (lambda re, im: (re, im), tuple),
}
# The paths of the real part's norm and of the imaginary part's.
HOLDERS = {
    "attributes": ("first", "second"),
    "named": ("re", "im"),
    "attributes in reverse": ("second", "first"),
    "list": ("norms.0", "norms.1"),
}


class Split(nn.Module):
    def __init__(self, holder, form):
        super().__init__()
        self.paths, (self.join, self.split) = HOLDERS[holder], FORMS[form]
        norms = nn.BatchNorm2d(3), nn.BatchNorm2d(3)
        if holder == "list":
            self.norms = nn.ModuleList(norms)
        else:
            for name, norm in zip(sorted(self.paths), norms, strict=True):
                self.add_module(name, norm)

    def forward(self, x):
        parts = zip(self.paths, self.split(x), strict=True)
        return self.join(*(self.get_submodule(path)(part) for path, part in parts))


def on_complex(layer, form, z):
    join, split = FORMS[form]
    y = layer(x := join(z.real, z.imag))
    assert type(y) is type(x)
    return torch.complex(*split(y))
