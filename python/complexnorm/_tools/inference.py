"""Makes a model that needs nothing but torch's own operations."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from .._core.call import ROWS
from .._core.torch_private import call_is_only_forward
from .._drop_ins.base import BaseDropIn
from .._drop_ins.children import CHILD_CLASSES
from .._drop_ins.two_norms import WithChildren
from .._layers.base import ComplexNorm
from .._layers.group_norm import GroupedNorm
from .._layers.layer_norm import RowNorm
from .._layers.mod_relu import ModReLU
from .._reference.inference import whitening_for
from .._routes.checked import flatten_rows
from .._rules.ruled import set_rule
from .inference_layers import Arithmetic, InferenceNorm, PlainModReLU, RealNorm
from .tree import replace_modules


def for_inference(model: nn.Module) -> nn.Module:
    """A copy of ``model`` in eval mode, with every layer of ours made of plain torch operations.

    What torch.fx, torch.export or ONNX make of it runs where complexnorm is not installed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for path, module in model.named_modules():
        if isinstance(module, ComplexNorm | ModReLU):
            _check_nothing_is_lost(path or "the model", module)
    # deepcopy refuses a tensor with a graph, as old weight_norm and other libraries' norms leave.
    detached = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in (*vars(module).values(), *module.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    duplicate = copy.deepcopy(model, detached).eval()
    for module in duplicate.modules():
        set_rule(module, None)
    with torch.no_grad():
        return replace_modules(duplicate, _in_torch_ops).eval()


def _check_nothing_is_lost(title: str, layer: Any) -> None:
    if type(layer).forward is not type(layer)._forward or not call_is_only_forward(layer):
        raise ValueError(f"for_inference cannot keep the hooks or the own forward of {title}")


def _in_torch_ops(layer: nn.Module) -> nn.Module | None:
    if isinstance(layer, ModReLU):
        plain = PlainModReLU(layer.bias, layer.channel_dim)
        return InferenceNorm(Arithmetic(None, plain, layer.layout, layer.channel_dim), {})
    if not isinstance(layer, ComplexNorm):
        return None
    channel_dim, interface = _channel_dim(layer), _expected_shape(layer)
    norms = (
        _real_norms(layer) if isinstance(layer, WithChildren) else _whitening(layer, channel_dim)
    )
    layout: Any = getattr(layer, "layout", None)
    if isinstance(layer, BaseDropIn):
        layout = layer._form if layer._form in ("last", "halves") else None
        names = "_form", "_arguments", "_library", "complex_axis"
        interface |= {name: getattr(layer, name) for name in names}
    activation = getattr(layer, "activation", None)
    if isinstance(activation, ModReLU):
        activation = PlainModReLU(activation.bias, channel_dim)
    return InferenceNorm(Arithmetic(norms, activation, layout, channel_dim), interface)


def _expected_shape(layer: ComplexNorm) -> dict[str, Any]:
    if isinstance(layer, WithChildren):  # which check for themselves
        return {}
    ndim = _batched_ndim(layer)
    return {
        "_row": getattr(layer, "normalized_shape", None),
        "_channels": layer._channels(),
        "_ndims": ndim and (ndim - 1, ndim),
    }


def _batched_ndim(layer: ComplexNorm) -> int | None:
    return layer._batched_ndim if isinstance(layer, GroupedNorm) else None


def _channel_dim(layer: Any) -> int:
    """Counted from the end where the axes in front may be absent."""
    if isinstance(layer, RowNorm):
        return -len(layer.normalized_shape)
    channel_dim: int = layer.dim if isinstance(layer, BaseDropIn) else layer.channel_dim
    ndim = _batched_ndim(layer)
    return channel_dim if ndim is None else channel_dim % ndim - ndim


def _whitening(layer: ComplexNorm, channel_dim: int) -> nn.Module:
    spec, stored = layer._describe()
    if spec.pooling == ROWS:
        stored = flatten_rows(stored, spec, layer.normalized_shape)  # type: ignore[arg-type]
    first_axis = channel_dim if spec.pooling == ROWS else 1 - (_batched_ndim(layer) or 0)
    return whitening_for(spec, stored.unpacked(spec), layer._channels(), first_axis)


def _real_norms(layer: WithChildren) -> tuple[nn.Module, nn.Module]:
    for member in layer.modules():
        if type(member) in CHILD_CLASSES:
            member.__class__ = RealNorm
            vars(member).pop("_sync", None)
    re, im = layer._state_owners()
    return re, im
