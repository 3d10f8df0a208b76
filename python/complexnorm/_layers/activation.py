"""A layer's activation: applied by the kernels where they can stand in for it, and else called."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._core.call import Form, Kind, Spec, State
from .._core.checks import tensors_in
from .._core.forms import Input, as_input, check_input, join_parts, split_parts
from .._core.packing import Tensors
from .._core.torch_private import call_is_only_forward, is_traced
from .._dispatch import inplace, mod_relu
from .._dispatch.normalize import normalize
from .._dispatch.validate import checked_call
from .mod_relu import ModReLU

Activation = nn.Module

# A subclass can be fused too, unless it has a forward of its own.
_FUSABLE = (nn.ReLU.forward, nn.LeakyReLU.forward, nn.PReLU.forward)
# These treat all values alike, so they can take them in the order of memory.
_UNIFORM = tuple(
    kind.forward
    for kind in (
        nn.GELU,
        nn.SiLU,
        nn.Mish,
        nn.ELU,
        nn.CELU,
        nn.SELU,
        nn.Softplus,
        nn.Tanh,
        nn.Sigmoid,
        nn.Hardtanh,
        nn.Hardswish,
        nn.Identity,
    )
)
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
    assert form.channels is not None
    is_fused = _runs_one_of(_FUSABLE, activation)
    check_activation(activation, form.channels, spec.inplace and is_fused)
    if not (is_fused or spec.inplace):
        return as_input(call_activation(activation, normalize(input, form, spec, state), form))
    if not is_fused:
        call = checked_call(input, form, spec, state)
        source = inplace.out_of_place(call)
        normalized = normalize(as_input(source.input), source.form, source.spec, source.state)
        return as_input(inplace.deliver(call, call_activation(activation, normalized, form)))
    if isinstance(activation, nn.PReLU):
        return normalize(input, form, spec, state._replace(slope=(activation.weight,)))
    return normalize(input, form, spec._replace(negative_slope=_slope_of(activation)), state)


def _runs_one_of(forwards: tuple[Any, ...], activation: Any) -> bool:
    return getattr(type(activation), "forward", None) in forwards and call_is_only_forward(
        activation
    )


def is_plain_prelu(activation: Any) -> bool:
    return _runs_one_of((nn.PReLU.forward,), activation)


def treats_all_values_alike(activation: Any) -> bool:
    return _runs_one_of((*_UNIFORM, nn.ReLU.forward, nn.LeakyReLU.forward), activation)


def call_activation(activation: Callable[..., Any], input: Input, form: Form) -> Tensors:
    """Call it once, on both parts joined along the batch, so that it sees a part's own axes."""
    output = (input,) if isinstance(input, Tensor) else tuple(input)
    if _runs_one_of(_UNIFORM, activation):
        return tuple([on_real_values(activation, tensor) for tensor in output])
    if _runs_one_of((ModReLU.forward,), activation):
        return tuple(tensors_in(mod_relu.check_and_run(input, form, activation.bias)))  # type: ignore[attr-defined]
    output, form = check_input(input, form)
    if isinstance(activation, ModReLU):
        return _call_mod_relu(activation, output, form)
    parts, axis = split_parts(output, form), form.channel_dim
    if isinstance(activation, nn.PReLU):  # which wants the channels on axis 1, and its own dtype
        moved = [part.movedim(axis, 1).to(activation.weight.dtype) for part in parts]
        re, im = [y.movedim(1, axis) for y in _on_joined(activation, moved, batch_axis=0)]
    elif axis != 1 and _holds_slopes_per_channel(activation):
        raise ValueError("with channel_dim other than 1, a PReLU must be the activation itself")
    else:
        re, im = _on_joined(activation, list(parts), batch_axis=int(axis == 0))
    if is_traced():
        return join_parts(
            (re.to(parts[0].dtype).clone(), im.to(parts[0].dtype).clone()), output, form
        )
    pair = torch.empty_like(parts[0]).copy_(re), torch.empty_like(parts[1]).copy_(im)
    return join_parts(pair, output, form)


def _holds_slopes_per_channel(activation: Any) -> bool:
    members = activation.modules() if isinstance(activation, nn.Module) else ()
    return any(isinstance(each, nn.PReLU) and each.num_parameters > 1 for each in members)


def _on_joined(activation: Callable[..., Any], parts: list[Tensor], batch_axis: int) -> Tensors:
    x = torch.cat(parts, batch_axis)
    y: Tensor = activation(x)
    if y.shape != x.shape:
        raise ValueError(f"activation must keep the shape {tuple(x.shape)}, got {tuple(y.shape)}")
    size = parts[0].shape[batch_axis]
    return y.narrow(batch_axis, 0, size), y.narrow(batch_axis, size, size)


def on_real_values(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply an elementwise function to a real tensor, or to both parts of a complex one."""
    if not x.is_complex():
        return function(x)
    order = None
    # Backward through the real view is fast only in the order of memory.
    if not (is_traced() or x.is_contiguous()):
        order = sorted(range(x.ndim), key=x.stride, reverse=True)
        x = x.permute(order)
    y = torch.view_as_complex(function(torch.view_as_real(x.resolve_conj())))
    return y if order is None else y.movedim(list(range(x.ndim)), order)


def _call_mod_relu(activation: ModReLU, input: Tensors, form: Form) -> Tensors:
    axes = form.channel_dim, activation.channel_dim
    if input[0].is_complex():
        return (activation(input[0].movedim(*axes)).movedim(*axes[::-1]),)
    re, im = activation(tuple([part.movedim(*axes) for part in split_parts(input, form)]))
    return join_parts((re.movedim(*axes[::-1]), im.movedim(*axes[::-1])), input, form)
