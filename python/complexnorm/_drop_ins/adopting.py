"""Builds drop-ins around the tensors of an original."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from .._core.collectives import GroupHandle
from .._core.torch_private import is_persistent
from .._layers.base import statistics_dtype
from .._libraries.constructors import Configuration
from .._libraries.state_formats import COUNTER, PARAMETERS
from .._libraries.table import LIBRARIES, CallStyle
from .base import BaseDropIn
from .building import around_children, per_sample_without_state, without_state
from .children import ChildBatchNorm, child_class_for
from .layer import ConvertedBatchNorm
from .split import SplitDropIn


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
) -> BaseDropIn:
    """A drop-in with the original's own parameters, their order, its statistics and its mode."""
    original, children, state_format = source.module, source.children, LIBRARIES[name].state
    layer: BaseDropIn
    if LIBRARIES[name].kind == "batch":
        layer_class = SplitDropIn if children else ConvertedBatchNorm
        layer = without_state(layer_class, name, call_style, arguments, children, configuration)
    else:
        layer = per_sample_without_state(name, call_style, arguments, configuration)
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
    if isinstance(layer, SplitDropIn) and isinstance(owners[0], nn.SyncBatchNorm):
        layer._set_sync(GroupHandle(owners[0].process_group))
    return layer


def around_two_norms(
    source: Source, name: str, call_style: CallStyle, arguments: Sequence[str]
) -> BaseDropIn:
    """A drop-in whose children are the original's own group, instance or layer norms."""
    modules = source.module._modules
    layer = around_children(modules, source.children, name, call_style, arguments, source.holder)
    layer.training = source.module.training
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


def _as_statistic(buffer: Tensor) -> Tensor:
    """Free of any graph that the original left on it, and in at least float32."""
    buffer = buffer.detach() if buffer.requires_grad else buffer
    return buffer.to(statistics_dtype(buffer.dtype)) if buffer.is_floating_point() else buffer
