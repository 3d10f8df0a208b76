"""The rules that come with the package. `convert` tries each on every small module, and the proof
tells which fits. Pickles hold their names."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._routes.functional import complex_batch_norm, complex_group_norm, complex_rms_norm
from .._routes.mod_relu import mod_relu
from .outline import attributes_of
from .ruled import Rule

# Some layers divide by a modulus or a norm that is at least this.
LEAST_MODULUS = 1e-12


def _state(module: nn.Module, count: int) -> list[Tensor]:
    """Return all of its tensors. One more than the rule reads could change its function later."""
    values = [value for member in module.modules() for value in attributes_of(member).values()]
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) != count:
        raise TypeError(f"it has {len(tensors)} tensors, not {count}")
    return tensors


def _unbiased(weight: Tensor, eps: float, count: int) -> dict[str, Any]:
    """Give the weight and eps with which our biased variance acts as an unbiased one."""
    share = (count - 1) / count
    return {"weight": weight * math.sqrt(share), "eps": eps * share}


def torchcvnn_layer_norm(module: Any, z: Tensor) -> Tensor:
    weight, bias = _state(module, 2)
    rows = z.reshape(-1, len(weight))
    settings = _unbiased(weight, module.eps, len(rows))
    y = complex_batch_norm(rows, None, None, bias=bias, training=True, **settings)
    return y.view(z.shape)


def torchcvnn_rms_norm(module: Any, z: Tensor) -> Tensor:
    """Together, z and -z have no mean, and the moments that z has about zero."""
    (weight,) = _state(module, 1)
    rows = z.reshape(-1, len(weight))
    settings = _unbiased(weight, module.eps, len(rows))
    y = complex_batch_norm(torch.cat((rows, -rows)), None, None, training=True, **settings)
    return y[: len(rows)].view(z.shape).clone()  # a view would keep the other half alive


def lucidrains_rms_norm(module: Any, z: Tensor) -> Tensor:
    (gain,) = _state(module, 1)
    size = len(gain)
    return complex_rms_norm(z, size, gain * (module.scale / size**0.5), LEAST_MODULUS**2 / size)


def merlin_instance_norm(module: Any, z: Tensor) -> Tensor:
    _state(module, 0)
    return complex_group_norm(z, z.shape[1], eps=getattr(module, "eps", 1e-5), circular=True)


def retnet_group_norm(module: Any, z: Tensor) -> Tensor:
    weight, bias = _state(module, 2)
    rows, groups = z.reshape(-1, len(weight)), module.num_groups
    settings = _unbiased(weight, module.eps, len(weight) // groups)
    bias = F.pad(bias.unsqueeze(1), (0, 1))
    return complex_group_norm(rows, groups, bias=bias, circular=True, **settings)


def any_mod_relu(module: nn.Module, z: Tensor) -> Tensor:
    """The bias is the module's one tensor, in any shape that broadcasts along one axis."""
    (bias,) = _state(module, 1)
    axis = next((k - bias.ndim for k, size in enumerate(bias.shape) if size > 1), -1)
    # The original does not save its bias, so the user is free to clamp it before backward.
    return mod_relu(z, bias.reshape(-1).clone(), channel_dim=axis)


def _on_parts(module: nn.Module, activation: Any, z: Tensor) -> Tensor:
    _state(module, 0)
    y = activation(torch.view_as_real(z))
    # The model may write to the result, so it must not be the tensor that backward reads.
    return torch.view_as_complex(y.clone() if hasattr(y.grad_fn, "_raw_saved_result") else y)


def child_on_parts(module: nn.Module, z: Tensor) -> Tensor:
    return _on_parts(module, next(module.children(), None), z)


def relu_on_parts(module: nn.Module, z: Tensor) -> Tensor:
    return _on_parts(module, F.relu, z)


def leaky_relu_on_parts(module: nn.Module, z: Tensor) -> Tensor:
    return _on_parts(module, lambda x: F.leaky_relu(x, getattr(module, "negative_slope", 0.01)), z)


def gelu_on_parts(module: nn.Module, z: Tensor) -> Tensor:
    return _on_parts(
        module, lambda x: F.gelu(x, approximate=getattr(module, "approximate", "none")), z
    )


def silu_on_parts(module: nn.Module, z: Tensor) -> Tensor:
    return _on_parts(module, F.silu, z)


def tanh_on_parts(module: nn.Module, z: Tensor) -> Tensor:
    return _on_parts(module, torch.tanh, z)


def sigmoid_on_parts(module: nn.Module, z: Tensor) -> Tensor:
    return _on_parts(module, torch.sigmoid, z)


# With what the table calls each.
SHIPPED: dict[Rule, str] = {
    any_mod_relu: "modReLU",
    child_on_parts: "activation on each part",
    torchcvnn_layer_norm: "torchcvnn's layer norm",
    torchcvnn_rms_norm: "torchcvnn's RMS norm",
    lucidrains_rms_norm: "lucidrains' RMS norm",
    retnet_group_norm: "RetNet's group norm",
    merlin_instance_norm: "MERLIN's instance norm",
    relu_on_parts: "ReLU on each part",
    leaky_relu_on_parts: "LeakyReLU on each part",
    gelu_on_parts: "GELU on each part",
    silu_on_parts: "SiLU on each part",
    tanh_on_parts: "tanh on each part",
    sigmoid_on_parts: "sigmoid on each part",
}
