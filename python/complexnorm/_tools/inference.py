"""Makes a model that needs nothing but torch's own operations."""

import copy

import torch
from torch import Tensor, nn

from .._core.call import COMPLEX_OR_PAIR
from .._core.torch_private import call_is_only_forward
from .._drop_ins.children import CHILD_CLASSES
from .._drop_ins.layer import DropIn
from .._drop_ins.split import SplitDropIn
from .._layers.base import statistics_dtype
from .._layers.batch_norm import ComplexBatchNorm
from .._layers.fusion import unfuse
from .inference_layers import Arithmetic, InferenceNorm, RealNorm, Whitening
from .tree import replace_modules


def for_inference(model: nn.Module) -> nn.Module:
    """A copy of ``model`` in eval mode, with every layer of ours made of plain torch operations.

    What torch.fx, torch.export or ONNX make of it runs where complexnorm is not installed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for path, module in model.named_modules():
        if isinstance(module, ComplexBatchNorm | DropIn):
            _check_nothing_is_lost(path or "the model", module)
    # deepcopy refuses a tensor with a graph, as old weight_norm and other libraries' norms leave.
    detached = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in (*vars(module).values(), *module.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    duplicate = copy.deepcopy(model, detached).eval()
    unfuse(duplicate)
    with torch.no_grad():
        return replace_modules(duplicate, _plain).eval()


def _check_nothing_is_lost(title: str, layer: ComplexBatchNorm | DropIn) -> None:
    if type(layer).forward is not type(layer)._forward or not call_is_only_forward(layer):
        raise ValueError(f"for_inference cannot keep the hooks or the own forward of {title}")


def _plain(layer: nn.Module) -> nn.Module | None:
    if isinstance(layer, ComplexBatchNorm):
        arithmetic = Arithmetic(
            _whitening(layer), layer.activation, layer.layout, layer.channel_dim
        )
        return InferenceNorm(arithmetic, {})
    if not isinstance(layer, DropIn):
        return None
    norms = _real_norms(layer) if isinstance(layer, SplitDropIn) else _whitening(layer)
    layout = layer._form if layer._form in ("last", "halves") else None
    names = "_form", "_arguments", "_library", "complex_axis"
    interface = {name: getattr(layer, name) for name in names}
    return InferenceNorm(Arithmetic(norms, layer.activation, layout, layer.dim), interface)


def _whitening(layer: ComplexBatchNorm | DropIn) -> Whitening:
    call = layer._describe((), COMPLEX_OR_PAIR, 1).unpacked()
    state = call.running_cov + call.weight + call.bias
    like = state[0].to(statistics_dtype(state[0].dtype)) if state else torch.empty(0)
    return Whitening(call, layer.num_features, like)


def _real_norms(layer: SplitDropIn) -> tuple[nn.Module, nn.Module]:
    for member in layer.modules():
        if type(member) in CHILD_CLASSES:
            member.__class__ = RealNorm
            vars(member).pop("_sync", None)
    re, im = layer._state_owners()
    return re, im
