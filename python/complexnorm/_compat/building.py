"""Builds drop-ins: from constructor arguments, or around the tensors of an original."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base import real_dtype, statistics_dtype
from .._checks import check_eps, check_integer, check_momentum
from .._collectives import GroupHandle
from .._torch_private import is_persistent
from .layer import DropIn
from .libraries import LIBRARIES, Form
from .signatures import Settings
from .split import Part, SplitDropIn
from .storage import COUNTER, PARAMETERS, Field, Role


def names() -> list[str]:
    """The names that :func:`drop_in` knows."""
    return list(LIBRARIES)


def drop_in(name: str, *args: Any, **kwargs: Any) -> nn.Module:
    """Build a replacement for the complex batch norm of the library ``name``.

    It takes that layer's constructor arguments, is called in the same way, has the same state dict
    and computes the same function.
    """
    if not isinstance(name, str) or name not in LIBRARIES:
        raise ValueError(f"name must be one of {', '.join(LIBRARIES)}, got {name!r}")
    library = LIBRARIES[name]
    try:
        settings = library.constructor(*args, **kwargs)
    except TypeError as error:
        message = str(error).replace(library.constructor.__name__ + "()", f"drop_in({name!r})")
        raise TypeError(message) from None
    layer = _without_state(name, library.form, library.arguments.split(), library.parts, settings)
    for holder in layer._holders():
        for role, field in library.state.fields.items():
            for key in field.names:
                tensor = _new_tensor(role, field, settings)
                if role in PARAMETERS:
                    holder.register_parameter(key, None if tensor is None else nn.Parameter(tensor))
                else:
                    holder.register_buffer(key, tensor)
    layer.reset_parameters()
    return layer


def _without_state(
    name: str, form: Form, arguments: Sequence[str], parts: Sequence[str], settings: Settings
) -> DropIn:
    check_integer("num_features", settings.channels)
    if settings.channels < 1:
        raise ValueError(f"there must be at least 1 complex channel, got {settings.channels}")
    check_eps(settings.eps)
    if settings.momentum is not None:
        check_momentum(settings.momentum)
    layer = (SplitDropIn if parts else DropIn)(name, form, arguments, int(settings.channels))
    if isinstance(layer, SplitDropIn):
        layer._parts = tuple(parts)
        for part in parts:
            layer.add_module(part, Part())
    for holder in layer._holders():
        vars(holder).update(
            num_features=layer.num_features,
            eps=settings.eps,
            momentum=settings.momentum,
            affine=settings.affine,
            track_running_stats=settings.track_running_stats,
        )
    vars(layer).update(settings.options)
    return layer


def _new_tensor(role: Role, field: Field, settings: Settings) -> Tensor | None:
    learned = role in PARAMETERS
    if role in settings.without or not (
        settings.affine if learned else settings.track_running_stats
    ):
        return None
    dtype = torch.get_default_dtype() if settings.dtype is None else settings.dtype
    if not (isinstance(dtype, torch.dtype) and real_dtype(dtype).is_floating_point):
        raise TypeError(f"dtype must be a floating torch.dtype, got {dtype!r}")
    if role == "counter":
        dtype = torch.int64
    elif field.is_complex:
        dtype = statistics_dtype(dtype).to_complex()
    else:
        dtype = real_dtype(dtype) if learned else statistics_dtype(dtype)
    return torch.zeros(field.shape(settings.channels), dtype=dtype, device=settings.device)


def around(
    original: nn.Module,
    name: str,
    form: Form,
    arguments: Sequence[str],
    parts: Sequence[str],
    settings: Settings,
) -> DropIn:
    """A drop-in with the original's own parameters, their order, its statistics and its mode."""
    layer = _without_state(name, form, arguments, parts, settings)
    layer.training = original.training
    layer._modules = {key: layer._modules[key] for key in original._modules}
    sources = [original.get_submodule(part) for part in parts] or [original]
    for holder, source in zip(layer._holders(), sources, strict=True):
        holder.training = source.training
        for key, parameter in source.named_parameters(recurse=False, remove_duplicate=False):
            holder.register_parameter(key, parameter)
        for key, buffer in source.named_buffers(recurse=False, remove_duplicate=False):
            holder.register_buffer(key, _as_statistic(key, buffer), is_persistent(source, key))
        for role, field in LIBRARIES[name].state.fields.items():
            register = holder.register_parameter if role in PARAMETERS else holder.register_buffer
            for key in field.names:
                if not hasattr(holder, key):
                    register(key, None)
    if isinstance(sources[0], nn.SyncBatchNorm):
        layer._sync = GroupHandle(sources[0].process_group)
    return layer


def _as_statistic(name: str, buffer: Tensor) -> Tensor:
    """Free of any graph that the original left on it, and in at least float32 or in int64."""
    if name == COUNTER:
        return buffer.long()
    buffer = buffer.detach() if buffer.requires_grad else buffer
    return buffer.to(statistics_dtype(buffer.dtype)) if buffer.is_floating_point() else buffer
