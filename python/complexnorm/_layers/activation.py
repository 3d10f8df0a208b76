"""A layer's activation: applied by the kernels where they can stand in for it, and else called."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._core.call import LAST, Form, Kind, Spec, State
from .._core.input import Input, as_input, check_input
from .._core.packing import Tensors
from .._core.torch_private import call_is_only_forward
from .._reference.forms import in_memory_format, join_parts, split_parts
from .._routes import inplace, mod_relu
from .._routes.checked import checked_call
from .._routes.normalize import normalize
from .mod_relu import ModReLU

Activation = nn.Module

# A subclass can be fused too, unless it has a forward of its own.
_FUSABLE = (nn.ReLU.forward, nn.LeakyReLU.forward, nn.PReLU.forward)
_NOT_ELEMENTWISE = (nn.Softmax, nn.Softmin, nn.LogSoftmax, nn.Softmax2d, nn.GLU, nn.Linear)
_COMPLEX_LIBRARIES = ("torchcvnn.", "complextorch.", "cplxmodule.", "complexPyTorch.", "complexNN.")
_COMPLEX_NAMES = ("modrelu", "zrelu", "cardioid")


def check_activation(activation: object, channels: int, in_place: bool) -> None:
    if not isinstance(activation, nn.Module) or isinstance(activation, _NOT_ELEMENTWISE):
        raise TypeError(
            "activation must be None, an elementwise module such as nn.ReLU(), or a "
            f"complexnorm.ModReLU(), got {activation!r}"
        )
    if isinstance(activation, nn.PReLU | ModReLU):
        is_prelu = isinstance(activation, nn.PReLU)
        count = activation.num_parameters if is_prelu else activation.num_features
        if count not in (1, channels):
            raise ValueError(
                f"activation must have 1 or {channels} {'slopes' if is_prelu else 'biases'}, one "
                f"for each complex channel, got {count}"
            )
    elif (kind := type(activation)).forward in _FUSABLE:
        if in_place and not _slope_of(activation):
            raise ValueError(inplace.WITH_RELU)
    elif kind.__module__.startswith(_COMPLEX_LIBRARIES) or kind.__name__.lower().endswith(
        _COMPLEX_NAMES
    ):
        raise TypeError(
            f"activation is called on real parts, but {kind.__name__} is made for complex values. "
            "Use complexnorm.ModReLU(), or put it after the norm."
        )


def _slope_of(activation: Activation) -> float:
    return activation.negative_slope if isinstance(activation, nn.LeakyReLU) else 0.0


def check_follows(activation: Activation, layout: str | None, channel_dim: int) -> None:
    """A ModReLU gets the norm's channels, so its own settings must not name others."""
    if isinstance(activation, ModReLU) and (
        activation.layout not in (None, layout) or activation.channel_dim not in (1, channel_dim)
    ):
        raise ValueError(
            f"activation must have the norm's layout={layout!r} and channel_dim={channel_dim}, or "
            f"its defaults, got {activation!r}"
        )


def check_option(kind: Kind, name: str, value: object) -> None:
    """Refuse to assign an option that only other kinds of norm have, and this one would ignore."""
    if name == "activation" and value is not None and kind in ("layer", "rms"):
        raise ValueError("a layer or RMS norm takes no activation. Put it after the norm.")
    if name == "inplace" and value and kind != "batch":
        raise ValueError("inplace must be False: only a batch norm can work in place")


def activation_of(layer: nn.Module) -> Activation | None:
    """Return `layer.activation` or None, ten times as fast as getattr finds a child."""
    activation = layer._modules.get("activation")
    return vars(layer).get("activation") if activation is None else activation


def normalize_and_activate(
    input: Input, form: Form, spec: Spec, state: State, activation: Activation | None
) -> Input:
    """Run a call with an activation, which may have been changed since the last call."""
    if activation is None:
        return normalize(input, form, spec, state)
    if isinstance(activation, nn.Module) and not (
        type(activation).forward in _FUSABLE and call_is_only_forward(activation)
    ):
        call = checked_call(input, form, spec, state)
        source = inplace.out_of_place(call)
        normalized = normalize(as_input(source.input), source.form, source.spec, source.state)
        return as_input(inplace.deliver(call, call_activation(activation, normalized, form)))
    assert form.channels is not None
    check_activation(activation, form.channels, spec.inplace)
    if isinstance(activation, nn.PReLU):
        return normalize(input, form, spec, state._replace(slope=(activation.weight,)))
    return normalize(input, form, spec._replace(negative_slope=_slope_of(activation)), state)


def call_activation(activation: Callable[..., Any], input: Input, form: Form) -> Tensors:
    """Call it on a real (N, C, ..., 2), so that PReLU finds the channels and hooks run once."""
    output, form = check_input(input, form)
    if isinstance(activation, ModReLU):
        return _call_mod_relu(activation, output, form)
    is_complex = output[0].is_complex()
    is_interleaved = is_complex or form.layout == LAST
    if is_interleaved:
        x = torch.view_as_real(output[0]) if is_complex else output[0]
    else:
        x = torch.stack(parts := split_parts(output, form), -1)
    # Unlike the kernels, torch's PReLU takes only input of its own dtype.
    dtype = activation.weight.dtype if isinstance(activation, nn.PReLU) else x.dtype
    y = activation(x.movedim(form.channel_dim, 1).to(dtype))
    y = y.to(x.dtype).movedim(1, form.channel_dim)
    if y.shape != x.shape:
        raise ValueError(f"activation must keep the shape {tuple(x.shape)}, got {tuple(y.shape)}")
    if is_interleaved:
        y = in_memory_format(y, x)
        return (torch.view_as_complex(y) if is_complex else y,)
    re, im = (torch.empty_like(part).copy_(y[..., k]) for k, part in enumerate(parts))
    return join_parts((re, im), output, form)


def _call_mod_relu(activation: ModReLU, input: Tensors, form: Form) -> Tensors:
    if type(activation).forward is ModReLU.forward and call_is_only_forward(activation):
        return mod_relu.run(input, form, activation.bias)
    axes = form.channel_dim, activation.channel_dim
    if input[0].is_complex():
        return (activation(input[0].movedim(*axes)).movedim(*axes[::-1]),)
    re, im = activation(tuple([part.movedim(*axes) for part in split_parts(input, form)]))
    return join_parts((re.movedim(*axes[::-1]), im.movedim(*axes[::-1])), input, form)
