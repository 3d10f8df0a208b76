"""Builds drop-ins: without state first, and then with new tensors or with those of an original."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.checks import check_eps, check_integer, check_momentum
from .._core.collectives import GroupHandle
from .._core.torch_private import is_persistent
from .._layers.base import check_dtype, real_dtype, statistics_dtype
from .._libraries.constructors import Configuration
from .._libraries.state_formats import COUNTER, PARAMETERS, Field, Role
from .._libraries.table import LIBRARIES, CallStyle
from .base import BaseDropIn
from .children import ChildBatchNorm, child_class_for
from .layer import ConvertedBatchNorm, DropIn
from .per_sample import GroupNormDropIn, LayerNormDropIn
from .two_norms import SplitDropIn, TwoNormsDropIn


class Interface(NamedTuple):
    """How a drop-in is called, and where its children lie."""

    library: str
    call_style: CallStyle
    arguments: Sequence[str]
    children: Sequence[str]  # the real part's first
    holder: str | None = None  # the name of a list that holds those


def names() -> list[str]:
    """List the names that :func:`drop_in` knows."""
    return list(LIBRARIES)


def drop_in(name: str, *args: Any, **kwargs: Any) -> nn.Module:
    """Build a replacement for the complex norm of the library ``name``.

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
    _check(configuration)
    interface = Interface(name, library.call_style, library.arguments.split(), library.children)
    if library.children and library.kind != "batch":
        children = {child: _real_norm(configuration) for child in library.children}
        return around_two_norms(nn.ModuleDict(children), interface)
    layer = _without_state(interface, configuration, DropIn)
    for owner in layer._state_owners():
        for role, field in library.state.fields.items():
            for key in field.names:
                _register(owner, role, key, _new_tensor(role, field, configuration))
    layer.reset_parameters()
    return layer


def around_two_norms(original: nn.Module, interface: Interface) -> TwoNormsDropIn:
    """Build a drop-in whose children are the original's own group, instance or layer norms."""
    layer = TwoNormsDropIn(*interface[:3])
    layer._modules.update(original._modules)
    layer._parts, layer._holder = tuple(interface.children), interface.holder
    layer.training = original.training
    if layer._kind() == "layer":
        layer.dim = -len(layer._shape())
    return layer


def around(
    original: nn.Module, interface: Interface, configuration: Configuration, renamed: dict[str, str]
) -> BaseDropIn:
    """Build a drop-in with the original's parameters, their order, its statistics and its mode.

    `renamed` leads from the library's names for buffers to the original's.
    """
    _check(configuration)
    layer = _without_state(interface, configuration, ConvertedBatchNorm)
    layer.training = original.training
    holder = original.get_submodule(interface.holder or "")
    layer._modules = {key: layer._modules[key] for key in holder._modules}
    if interface.holder is not None:
        own_holder = type(holder)()
        own_holder.training, own_holder._modules = holder.training, layer._modules
        layer._modules = {interface.holder: own_holder}
        vars(layer)["_holder"] = interface.holder
    if renamed:
        layer._renamed = [
            (role, tuple(renamed.get(key, key) for key in keys)) for role, keys in layer._names()
        ]
    owners = [holder.get_submodule(child) for child in interface.children] or [original]
    for ours, theirs in zip(layer._state_owners(), owners, strict=True):
        ours.training = theirs.training
        if interface.children:
            ours.__class__ = child_class_for(theirs)
        for key, parameter in theirs.named_parameters(recurse=False, remove_duplicate=False):
            ours.register_parameter(key, parameter)
        for key, buffer in theirs.named_buffers(recurse=False, remove_duplicate=False):
            is_counter = key == renamed.get(COUNTER, COUNTER)
            statistic = buffer.long() if is_counter else _as_statistic(buffer)
            ours.register_buffer(key, statistic, is_persistent(theirs, key))
        for role, key in [(role, key) for role, keys in layer._names() for key in keys]:
            if not hasattr(ours, key):
                _register(ours, role, key, None)
    if isinstance(layer, SplitDropIn) and isinstance(owners[0], nn.SyncBatchNorm):
        layer._set_sync(GroupHandle(owners[0].process_group))
    return layer


def adopt_children(layer: BaseDropIn, original: nn.Module) -> None:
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


def _check(configuration: Configuration) -> None:
    if check_integer("num_features", configuration.channels) < 1:
        raise ValueError(f"there must be at least 1 complex channel, got {configuration.channels}")
    check_eps(configuration.eps)
    if configuration.momentum is not None:
        check_momentum(configuration.momentum)


def _real_norm(configuration: Configuration) -> nn.Module:
    channels, eps, momentum, affine, *_ = configuration
    if row := configuration.options.get("normalized_shape"):
        return nn.LayerNorm(row, eps, affine)
    return nn.InstanceNorm2d(channels, eps, momentum, affine)  # type: ignore[arg-type]


def _without_state(
    interface: Interface, configuration: Configuration, whitening: type[DropIn]
) -> BaseDropIn:
    (channels, eps, momentum, affine, tracks), options = configuration[:5], configuration.options
    kind = LIBRARIES[interface.library].kind
    layer: BaseDropIn
    if kind in ("layer", "rms"):
        layer = LayerNormDropIn(*interface[:3])
        vars(layer).update(options, eps=eps, dim=-len(options["normalized_shape"]))
    elif kind != "batch":
        layer = GroupNormDropIn(*interface[:3])
        vars(layer).update(options, eps=eps, num_channels=channels)
    else:
        layer = (SplitDropIn if interface.children else whitening)(*interface[:3])
        vars(layer).update(options, num_features=int(channels))
        for child in interface.children:
            vars(layer)["_parts"] = tuple(interface.children)
            layer.add_module(
                child, ChildBatchNorm(int(channels), affine=False, track_running_stats=False)
            )
        for owner in layer._state_owners():
            vars(owner).update(
                eps=eps, momentum=momentum, affine=affine, track_running_stats=tracks
            )
    return layer


def _register(owner: nn.Module, role: Role, key: str, tensor: Tensor | None) -> None:
    if role in PARAMETERS:
        owner.register_parameter(key, None if tensor is None else nn.Parameter(tensor))
    else:
        owner.register_buffer(key, tensor)


def _new_tensor(role: Role, field: Field, configuration: Configuration) -> Tensor | None:
    learned = role in PARAMETERS
    if role in configuration.without or not (
        configuration.affine if learned else configuration.track_running_stats
    ):
        return None
    dtype = check_dtype(configuration.dtype)
    if role == "counter":
        dtype = torch.int64
    elif field.is_complex:
        dtype = statistics_dtype(dtype).to_complex()
    else:
        dtype = real_dtype(dtype) if learned else statistics_dtype(dtype)
    shape = field.shape(configuration.channels)
    if row := configuration.options.get("normalized_shape"):  # those formats have the row last
        shape = (*shape[:-1], *row)
    return torch.zeros(shape, dtype=dtype, device=configuration.device)


def _as_statistic(buffer: Tensor) -> Tensor:
    """Free a buffer of any graph that the original left on it, and make it at least float32."""
    buffer = buffer.detach() if buffer.requires_grad else buffer
    return buffer.to(statistics_dtype(buffer.dtype)) if buffer.is_floating_point() else buffer
