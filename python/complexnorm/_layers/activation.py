"""A layer's activation: applied by the kernels where they can stand in for it, and else called."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._core.call import Form, Spec, State
from .._core.input import Input, as_input, check_input
from .._core.packing import Tensors
from .._core.torch_private import call_is_only_forward
from .._reference.forms import join_parts, split_parts
from .._routes import inplace
from .._routes.checked import checked_call
from .base import ComplexNorm

Activation = nn.ReLU | nn.LeakyReLU | nn.PReLU

# A subclass can be fused too, unless it has a forward of its own.
_FUSABLE = (nn.ReLU.forward, nn.LeakyReLU.forward, nn.PReLU.forward)


def check_activation(activation: object, channels: int, in_place: bool) -> None:
    if getattr(type(activation), "forward", None) not in _FUSABLE:
        raise TypeError(
            f"activation must be None, nn.ReLU(), nn.LeakyReLU() or nn.PReLU(), got {activation!r}"
        )
    if isinstance(activation, nn.PReLU):
        if activation.num_parameters not in (1, channels):
            raise ValueError(
                f"activation must have 1 or {channels} slopes, one for each complex channel, got "
                f"{activation.num_parameters}"
            )
    elif in_place and getattr(activation, "negative_slope", 0) == 0:
        raise ValueError(inplace.WITH_RELU)


class ActivatedNorm(ComplexNorm):
    """A layer that may have an activation of its own."""

    activation: Activation | None

    def _run(self, input: Input, form: Form, spec: Spec, state: State) -> Input:
        """Run a call with the activation, which may have been changed since the last one."""
        activation = self._modules.get("activation")  # getattr is ten times slower for a module
        if activation is None and (activation := self.activation) is None:
            return self._compute(input, form, spec, state)
        if isinstance(activation, nn.Module) and not (
            type(activation).forward in _FUSABLE and call_is_only_forward(activation)
        ):
            call = checked_call(input, form, spec, state)
            source = inplace.out_of_place(call)
            y = call_activation(activation, self._compute(as_input(source[0]), *source[1:]), form)
            return as_input(inplace.deliver(call, y))
        check_activation(activation, self._channels(), spec.inplace)
        if isinstance(activation, nn.PReLU):
            return self._compute(input, form, spec, state._replace(slope=(activation.weight,)))
        slope = activation.negative_slope if isinstance(activation, nn.LeakyReLU) else 0.0
        return self._compute(input, form, spec._replace(negative_slope=slope), state)


def call_activation(activation: Callable[[Tensor], Tensor], input: Input, form: Form) -> Tensors:
    """Call it on a real (N, C, ..., 2), so that PReLU finds the channels and hooks run once."""
    output, form = check_input(input, form)
    re, im = split_parts(output, form)
    x = torch.stack((re, im), -1).movedim(form.channel_dim, 1)
    # Unlike the kernels, torch's PReLU takes only input of its own dtype.
    dtype = activation.weight.dtype if isinstance(activation, nn.PReLU) else x.dtype
    y = activation(x.to(dtype)).to(x.dtype).movedim(1, form.channel_dim)
    pair = torch.empty_like(re).copy_(y[..., 0]), torch.empty_like(im).copy_(y[..., 1])
    return join_parts(pair, output, form)
