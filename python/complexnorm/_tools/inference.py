"""Makes a model that needs nothing but torch's own operations."""

import copy
import dataclasses
import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from .._backends.reference.inference import whitening_for
from .._core.call import HALVES, LAST, ROWS, Spec, State
from .._core.torch_private import call_is_only_forward
from .._dispatch.validate import flatten_rows
from .._layers.activation import activation_of
from .._layers.convolution import ComplexConv
from .._layers.layer_norm import RowNorm
from .._layers.mod_relu import ModReLU
from .._layers.native import NativeNorm
from ..compat._convert.converted import Converted
from ..compat._convert.find import Match
from ..compat._drop_ins.formats import STYLES
from ..compat._drop_ins.layers import DropIn
from ..compat._drop_ins.library_norm import LibraryNorm, Options
from ..compat._drop_ins.two_norms import CHILD_CLASSES, SplitDropIn
from .folding import FoldedConv
from .inference_layers import (
    Arithmetic,
    InferenceNorm,
    PlainModReLU,
    RealNorm,
    check_nothing_is_lost,
    plain_arithmetic,
)
from .sync import replace_modules

_LAYOUTS = {LAST: "last", HALVES: "halves"}
_REAL_BATCH_NORMS = (*CHILD_CLASSES, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def for_inference(model: nn.Module) -> nn.Module:
    """Return a copy of ``model`` in eval mode, with our layers made of plain torch operations.

    What torch.fx, torch.export or ONNX make of it runs where complexnorm is not installed.

    Example:
        >>> plain = cn.for_inference(cn.ComplexBatchNorm1d(4, layout="halves"))
        >>> program = torch.export.export(plain, (torch.randn(2, 8, 10),))
        >>> "complexnorm" in str(program.graph)
        False
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for path, module in model.named_modules():
        if isinstance(module, NativeNorm | DropIn | ModReLU | ComplexConv):
            check_nothing_is_lost("for_inference", path or "the model", module)
    # deepcopy refuses a tensor with a graph, as old weight_norm and other libraries' norms leave.
    detached = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in (*vars(module).values(), *module.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    duplicate = copy.deepcopy(model, detached).eval()
    with torch.no_grad():
        return replace_modules(duplicate, _in_torch_ops).eval()


def _in_torch_ops(layer: nn.Module) -> nn.Module | None:
    if isinstance(layer, ModReLU):
        plain = PlainModReLU(layer.bias, layer.channel_dim)
        interface = {"_channels": None if plain.is_shared else len(layer.bias)}
        return InferenceNorm(Arithmetic(None, plain, layer.layout, layer.channel_dim), interface)
    if isinstance(layer, ComplexConv):
        return FoldedConv(layer)
    if isinstance(layer, NativeNorm):
        return _of_native(layer)
    if isinstance(layer, DropIn):
        return _of_drop_in(layer)
    return _of_converted(layer) if isinstance(layer, Converted) else None


def _of_native(layer: Any) -> InferenceNorm:
    ndim = getattr(layer, "_batched_ndim", None)
    row = layer.normalized_shape if isinstance(layer, RowNorm) else None
    channel_dim = -len(row) if row else layer.channel_dim
    if ndim is not None:  # count from the end, as the batch's axis may be absent
        channel_dim = channel_dim % ndim - ndim
    shape = row or (layer._channels(),)
    spec, state = layer._describe()
    whitening = _whitening(spec, state, shape, first_pooled_axis=1 - (ndim or 0))
    arithmetic = plain_arithmetic(whitening, activation_of(layer), layer.layout, channel_dim)
    ndims = None if ndim is None else (ndim - 1, ndim)
    return InferenceNorm(arithmetic, {"_row": row, "_channels": shape[0], "_ndims": ndims})


def _of_drop_in(layer: DropIn) -> InferenceNorm:
    norm = layer._norm
    interface = {"_arguments": layer._arguments, "complex_axis": layer.complex_axis}
    if isinstance(layer, SplitDropIn):  # whose children may be anything by now
        norm = dataclasses.replace(norm, kind="batch")
    return _of_library(layer, norm, layer._options(), interface)


def _of_converted(module: Any) -> InferenceNorm | None:
    """Give a norm our arithmetic while its guard holds, and any other module its own class."""
    conversion = module._complexnorm
    match, norm = conversion.found, conversion.norm
    is_as_converted = type(module) is conversion.subclass and call_is_only_forward(module)
    if (
        norm is not None
        and is_as_converted
        and isinstance(match, Match)
        and not match.change(module)
    ):
        signatures = [cases[0].call.signature for cases in match.cases.values()]
        parameters = list(inspect.signature(module.forward).parameters)
        interface = {
            "_arguments": parameters[: 2 if norm.style.box == "arguments" else 1],
            "_ndims": sorted({each.ndim - (norm.style.layout == LAST) for each in signatures}),
        }
        return _of_library(module, norm, conversion.options(module), interface)
    if type(module) is not conversion.subclass or conversion.obstacle(module):
        raise ValueError(
            f"for_inference cannot keep what was done to a {type(module).__name__} after it was "
            "converted"
        )
    module.__class__ = conversion.own_class
    return None


def _of_library(
    module: nn.Module, norm: LibraryNorm, options: Options, interface: dict[str, Any]
) -> InferenceNorm:
    has_rows = norm.kind in ("layer", "rms")
    (interface["_form"],) = (name for name, style in STYLES.items() if style == norm.style)
    norms: Any
    if norm.parts:
        norms = tuple(norm.owners(module))
        for member in module.modules():
            if type(member) in _REAL_BATCH_NORMS:
                member.__class__ = RealNorm
                vars(member).pop("_sync", None)
    else:
        norms = _whitening(*norm.describe((module,), options), norm.shape, first_pooled_axis=1)
        interface.update(_row=norm.shape if has_rows else None, _channels=norm.shape[0])
    layout = _LAYOUTS.get(norm.style.layout) if norm.style.axis is None else None
    channel_dim = -len(norm.shape) if has_rows else norm.dim
    return InferenceNorm(
        plain_arithmetic(norms, options.activation, layout, channel_dim), interface
    )


def _whitening(
    spec: Spec, state: State, shape: tuple[int, ...], first_pooled_axis: int
) -> nn.Module:
    if spec.pooling == ROWS:
        state, first_pooled_axis = flatten_rows(state, spec, shape), -len(shape)
    return whitening_for(spec, state.unpacked(spec), math.prod(shape), first_pooled_axis)
