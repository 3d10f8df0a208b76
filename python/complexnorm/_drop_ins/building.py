"""Builds drop-ins: from constructor arguments, or around the tensors of an original."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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


class Source(NamedTuple):
    """An original, and where its state lies."""

    module: nn.Module
    children: Sequence[str]  # of a split layer, the real part's first
    holder: str | None  # the name of a list that holds those
    renamed: dict[str, str]  # from the library's names for buffers to its own


def around(
    source: Source,
    name: str,
    call_style: CallStyle,
    arguments: Sequence[str],
    configuration: Configuration,
) -> DropIn:
    """A drop-in with the original's own parameters, their order, its statistics and its mode."""
    original, children, state_format = source.module, source.children, LIBRARIES[name].state
    kind = SplitDropIn if children else ConvertedBatchNorm
    layer = _without_state(kind, name, call_style, arguments, children, configuration)
    layer.training = original.training
    holder = original.get_submodule(source.holder or "")
    layer._modules = {key: layer._modules[key] for key in holder._modules}
    if source.holder is not None:
        own_holder = type(holder)()
        own_holder.training, own_holder._modules = holder.training, layer._modules
        layer._modules = {source.holder: own_holder}
        vars(layer)["_holder"] = source.holder
    if source.renamed:
        layer._renamed = [
            (role, tuple(source.renamed.get(key, key) for key in keys))
            for role, keys in state_format.entries_by_role
        ]
    counter = source.renamed.get(COUNTER, COUNTER)
    owners = [holder.get_submodule(child) for child in children] or [original]
    for ours, theirs in zip(layer._state_owners(), owners, strict=True):
        ours.training = theirs.training
        if children:
            ours.__class__ = child_class_for(theirs)
        for key, parameter in theirs.named_parameters(recurse=False, remove_duplicate=False):
            ours.register_parameter(key, parameter)
        for key, buffer in theirs.named_buffers(recurse=False, remove_duplicate=False):
            statistic = buffer.long() if key == counter else _as_statistic(buffer)
            ours.register_buffer(key, statistic, is_persistent(theirs, key))
        for role, keys in layer._names():
            register = ours.register_parameter if role in PARAMETERS else ours.register_buffer
            for key in keys:
                if not hasattr(ours, key):
                    register(key, None)
    if isinstance(owners[0], nn.SyncBatchNorm):
        layer._set_sync(GroupHandle(owners[0].process_group))
    return layer


def adopt_children(layer: DropIn, original: nn.Module) -> None:
    """Move the original's own children into a split drop-in that has taken its place.

    Whoever holds them, such as a schedule of momentum, then goes on steering the model.
    """
    for path, child in list(layer.named_modules()):
        if isinstance(child, ChildBatchNorm):
            adopted = original.get_submodule(path)
            adopted.__class__ = type(child)
            vars(adopted).update(vars(child))
            vars(adopted).pop("process_group", None)
            layer.set_submodule(path, adopted)


def _as_statistic(buffer: Tensor) -> Tensor:
    """Free of any graph that the original left on it, and in at least float32."""
    buffer = buffer.detach() if buffer.requires_grad else buffer
    return buffer.to(statistics_dtype(buffer.dtype)) if buffer.is_floating_point() else buffer
