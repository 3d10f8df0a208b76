"""Builds drop-ins: from constructor arguments, or around the tensors of an original."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import check_eps, check_integer, check_momentum
from .._core.collectives import GroupHandle
from .._core.torch_private import is_persistent
from .._layers.base import real_dtype, statistics_dtype
from .._libraries.constructors import Configuration
from .._libraries.state_formats import COUNTER, PARAMETERS, Field, Role
from .._libraries.table import LIBRARIES, CallStyle
from .children import ChildBatchNorm, child_class_for
from .layer import ConvertedBatchNorm, DropIn
from .split import SplitDropIn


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
        configuration = library.constructor(*args, **kwargs)
    except TypeError as error:
        message = str(error).replace(library.constructor.__name__ + "()", f"drop_in({name!r})")
        raise TypeError(message) from None
    kind = SplitDropIn if library.children else DropIn
    layer = _without_state(
        kind, name, library.call_style, library.arguments.split(), library.children, configuration
    )
    for owner in layer._state_owners():
        for role, field in library.state.fields.items():
            for key in field.names:
                tensor = _new_tensor(role, field, configuration)
                if role in PARAMETERS:
                    owner.register_parameter(key, None if tensor is None else nn.Parameter(tensor))
                else:
                    owner.register_buffer(key, tensor)
    layer.reset_parameters()
    return layer


def _without_state(
    kind: type[DropIn],
    name: str,
    call_style: CallStyle,
    arguments: Sequence[str],
    children: Sequence[str],
    configuration: Configuration,
) -> DropIn:
    check_integer("num_features", configuration.channels)
    if configuration.channels < 1:
        raise ValueError(f"there must be at least 1 complex channel, got {configuration.channels}")
    check_eps(configuration.eps)
    if configuration.momentum is not None:
        check_momentum(configuration.momentum)
    layer = kind(name, call_style, arguments, int(configuration.channels))
    if isinstance(layer, SplitDropIn):
        layer._parts = tuple(children)
        for child in children:
            stateless = ChildBatchNorm(layer.num_features, affine=False, track_running_stats=False)
            layer.add_module(child, stateless)
    for owner in layer._state_owners():
        vars(owner).update(
            num_features=layer.num_features,
            eps=configuration.eps,
            momentum=configuration.momentum,
            affine=configuration.affine,
            track_running_stats=configuration.track_running_stats,
        )
    vars(layer).update(configuration.options)
    return layer


def _new_tensor(role: Role, field: Field, configuration: Configuration) -> Tensor | None:
    learned = role in PARAMETERS
    if role in configuration.without or not (
        configuration.affine if learned else configuration.track_running_stats
    ):
        return None
    dtype = torch.get_default_dtype() if configuration.dtype is None else configuration.dtype
    if not (isinstance(dtype, torch.dtype) and real_dtype(dtype).is_floating_point):
        raise TypeError(f"dtype must be a floating torch.dtype, got {dtype!r}")
    if role == "counter":
        dtype = torch.int64
    elif field.is_complex:
        dtype = statistics_dtype(dtype).to_complex()
    else:
        dtype = real_dtype(dtype) if learned else statistics_dtype(dtype)
    return torch.zeros(
        field.shape(configuration.channels), dtype=dtype, device=configuration.device
    )


def around(
    original: nn.Module,
    name: str,
    call_style: CallStyle,
    arguments: Sequence[str],
    children: Sequence[str],
    configuration: Configuration,
) -> DropIn:
    """A drop-in with the original's own parameters, their order, its statistics and its mode."""
    kind = SplitDropIn if children else ConvertedBatchNorm
    layer = _without_state(kind, name, call_style, arguments, children, configuration)
    layer.training = original.training
    layer._modules = {key: layer._modules[key] for key in original._modules}
    sources = [original.get_submodule(child) for child in children] or [original]
    for owner, source in zip(layer._state_owners(), sources, strict=True):
        owner.training = source.training
        if children:
            owner.__class__ = child_class_for(source)
        for key, parameter in source.named_parameters(recurse=False, remove_duplicate=False):
            owner.register_parameter(key, parameter)
        for key, buffer in source.named_buffers(recurse=False, remove_duplicate=False):
            owner.register_buffer(key, _as_statistic(key, buffer), is_persistent(source, key))
        for role, field in LIBRARIES[name].state.fields.items():
            register = owner.register_parameter if role in PARAMETERS else owner.register_buffer
            for key in field.names:
                if not hasattr(owner, key):
                    register(key, None)
    if isinstance(sources[0], nn.SyncBatchNorm):
        layer._set_sync(GroupHandle(sources[0].process_group))
    return layer


def adopt_children(layer: DropIn, original: nn.Module) -> None:
    """Move the original's own children into a split drop-in, as they are about to be swapped.

    Whoever holds them, such as a schedule of momentum, then goes on steering the model.
    """
    for name, child in list(layer.named_children()):
        adopted = original.get_submodule(name)
        adopted.__class__ = type(child)
        vars(adopted).update(vars(child))
        vars(adopted).pop("process_group", None)
        layer.add_module(name, adopted)


def _as_statistic(name: str, buffer: Tensor) -> Tensor:
    """Free of any graph that the original left on it, and in at least float32 or in int64."""
    if name == COUNTER:
        return buffer.long()
    buffer = buffer.detach() if buffer.requires_grad else buffer
    return buffer.to(statistics_dtype(buffer.dtype)) if buffer.is_floating_point() else buffer
