"""What a rule is, and the rules for modules whose state does not tell what they compute."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core.call import COMPLEX_OR_PAIR, Form
from ..._core.torch_private import under_forward_ad
from ..._dispatch import mod_relu
from ..._layers.activation import on_real_values
from ..._layers.base import tensor_of
from ...ops import complex_batch_norm, complex_group_norm, complex_rms_norm
from .._drop_ins.formats import call_in_style
from .._drop_ins.library_norm import NO_OPTIONS, LibraryNorm, Options, Path, member_at
from .closed_world import ACTIVATIONS, Step

# Some layers divide by a modulus or a length that they clamp to at least this.
_LEAST_MODULUS = 1e-12


class Rule(NamedTuple):
    """A function that may compute a module's output. Only a comparison tells whether it does."""

    name: str
    compute: Callable[..., Any]  # given the module, and then the arguments of its forward
    live: tuple[str, ...] = ()  # the settings whose every value it follows
    floor: float = 0.0  # a clamp from below up to this, which it deliberately does without
    norm: LibraryNorm | None = None
    is_vouched: bool = False  # by the user, who wrote it


def library_rule(name: str, norm: LibraryNorm) -> Rule:
    def compute(module: nn.Module, *args: Any, options: Options = NO_OPTIONS) -> Any:
        owners = norm.owners(module)
        return call_in_style(norm.style, args, lambda input: norm.normalize(owners, options, input))

    return Rule(name, compute, live=(norm.eps_name, "momentum"), norm=norm)


def tensors_of(module: nn.Module) -> dict[tuple[Path, str], Tensor]:
    """Find all tensors of a module and of those inside it, be they registered or not."""
    return {
        (tuple(filter(None, path.split("."))), name): value
        for path, member in module.named_modules(remove_duplicate=False)
        for name, value in {**member._parameters, **member._buffers, **vars(member)}.items()
        if isinstance(value, Tensor)
    }


def shipped_rules(module: nn.Module, steps: list[tuple[str, Step]]) -> Iterator[Rule]:
    """Propose rules for a module of one complex tensor, whose forward took these steps."""
    places = list(tensors_of(module))

    def with_state(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def compute(module: nn.Module, z: Tensor) -> Tensor:
            state = [tensor_of(member_at(module, path), name) for path, name in places]
            return function(module, z, *state)

        return compute

    activations = [(name, step) for name, step in steps if name in ACTIVATIONS]
    if len(places) == 0 and len(activations) == 2:
        name, step = activations[0]
        yield Rule(f"{name} on each part", partial(_on_parts, step))
    if len(places) == 0:
        yield Rule("circular instance norm", _circular_instance_norm, live=("eps",))
    if len(places) == 1:
        for by_angle in (False, True):
            yield Rule("modReLU", with_state(partial(_mod_relu, by_angle)), floor=_LEAST_MODULUS)
        yield Rule("torchcvnn's RMS norm", with_state(_torchcvnn_rms_norm), live=("eps",))
        yield Rule("lucidrains' RMS norm", with_state(_lucidrains_rms_norm), floor=_LEAST_MODULUS)
    if len(places) == 2:
        yield Rule("torchcvnn's layer norm", with_state(_torchcvnn_layer_norm), live=("eps",))
        yield Rule("RetNet's group norm", with_state(_retnet_group_norm), live=("eps",))


def _on_parts(step: Step, module: nn.Module, z: Tensor) -> Tensor:
    """Run the forward's own activation once on the real view, in place of once on each part."""

    def activate(x: Tensor) -> Tensor:
        y: Tensor = step.function(x, *step.args, **step.kwargs)
        # The model may write to the result, so it must not be the tensor that backward reads.
        return y.clone() if hasattr(y.grad_fn, "_raw_saved_result") else y

    y = on_real_values(activate, z)
    # torch forbids later writes to a view that was made under no_grad.
    return y if torch.is_grad_enabled() or under_forward_ad() else y.detach()


def _mod_relu(by_angle: bool, module: nn.Module, z: Tensor, bias: Tensor) -> Any:
    """The bias may have any shape that broadcasts along one axis."""
    axis = next((k - bias.ndim for k, size in enumerate(bias.shape) if size > 1), -1)
    # The original does not save its bias, so the user is free to clamp it before backward.
    copy = bias.reshape(-1).to(z.device, copy=True)
    return mod_relu.check_and_run(z, Form(COMPLEX_OR_PAIR, axis), copy, by_angle)


def _circular_instance_norm(module: Any, z: Tensor) -> Tensor:
    return complex_group_norm(z, z.shape[1], eps=getattr(module, "eps", 1e-5), circular=True)


def _unbiased(weight: Tensor, eps: float, count: int) -> dict[str, Any]:
    """Give the weight and eps with which our biased variance acts as an unbiased one."""
    if count == 1:
        raise ValueError("Expected more than 1 value to normalise over, got 1")
    share = (count - 1) / count if count else 1.0
    return {"weight": weight * math.sqrt(share), "eps": eps * share}


def _torchcvnn_layer_norm(module: Any, z: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """It pools each element over all leading axes, as a batch norm would."""
    rows = z.reshape(-1, len(weight))
    settings = _unbiased(weight, module.eps, len(rows))
    return complex_batch_norm(rows, None, None, bias=bias, training=True, **settings).view(z.shape)


def _torchcvnn_rms_norm(module: Any, z: Tensor, weight: Tensor) -> Tensor:
    """Together, z and -z have no mean, and the moments that z has about zero."""
    rows = z.reshape(-1, len(weight))
    settings = _unbiased(weight, module.eps, len(rows))
    y = complex_batch_norm(torch.cat((rows, -rows)), None, None, training=True, **settings)
    return y[: len(rows)].view(z.shape).clone()  # a view would keep the other half alive


def _lucidrains_rms_norm(module: Any, z: Tensor, gain: Tensor) -> Tensor:
    size = len(gain)
    return complex_rms_norm(z, size, gain * (module.scale / size**0.5), _LEAST_MODULUS**2 / size)


def _retnet_group_norm(module: Any, z: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    rows, groups = z.reshape(-1, len(weight)), module.num_groups
    settings = _unbiased(weight, module.eps, len(weight) // groups)
    bias = torch.stack((bias, torch.zeros_like(bias)), 1)
    return complex_group_norm(rows, groups, bias=bias, circular=True, **settings)
