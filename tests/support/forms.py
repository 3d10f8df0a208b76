"""Converts complex tensors to and from each input form."""

import torch

FORMS = ("complex", "pair", "last", "halves")


def layout_of(form):
    return form if form in ("last", "halves") else None


def to_form(z, form, dtype=None, channel_dim=1):
    """A new, differentiable copy of z, whose parts have `dtype`. Only "last" loses z's strides."""
    re, im = (part.to(dtype or part.dtype, copy=True) for part in (z.real, z.imag))
    if form == "complex":
        return torch.complex(re, im)
    if form == "pair":
        return re, im
    return torch.stack((re, im), -1) if form == "last" else torch.cat((re, im), channel_dim)


def to_complex(x, form, channel_dim=1):
    """The inverse of to_form, in complex128."""
    if form == "complex":
        x = torch.view_as_real(x.resolve_conj())
    if form != "pair":
        x = x.chunk(2, channel_dim) if form == "halves" else x.unbind(-1)
    return torch.complex(x[0].double(), x[1].double())


def parts_of(x):
    return x if isinstance(x, tuple) else (x,)


def map_parts(function, x):
    return tuple(map(function, x)) if isinstance(x, tuple) else function(x)


def as_leaf(x):
    return map_parts(lambda part: part.detach().requires_grad_(), x)


def channels_last(z):
    return z.movedim(1, -1).contiguous().movedim(-1, 1)
