"""Builds a drop-in by its name, and tells which drop-in a foreign checkpoint needs."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.call import Kind
from ..._core.checks import check_eps, check_integer, check_momentum
from ..._layers.base import check_dtype, real_dtype, statistics_dtype
from .formats import NATIVE_FORMAT, PARAMETERS, Field, Role
from .layers import DropIn, WhiteningDropIn
from .libraries import CONVERTIBLE, LIBRARIES, Configuration, Library
from .two_norms import ChildBatchNorm, SplitDropIn


def names() -> list[str]:
    """List the names that :func:`drop_in` knows.

    Example:
        >>> "complexpytorch" in cn.compat.names()
        True
    """
    return list(LIBRARIES)


def drop_in(name: str, *args: Any, **kwargs: Any) -> nn.Module:
    """Build a replacement for the complex norm of the library ``name``.

    It takes that layer's constructor arguments, is called in the same way, has the same state dict
    and computes the same function.

    Example:
        >>> cn.compat.drop_in("dccrn", 8)(torch.randn(2, 8, 5, 5)).shape
        torch.Size([2, 8, 5, 5])
    """
    if not isinstance(name, str) or name not in LIBRARIES:
        raise ValueError(f"name must be one of {', '.join(LIBRARIES)}, got {name!r}")
    library = LIBRARIES[name]
    try:
        configuration = library.constructor(*args, **kwargs)
    except TypeError as error:
        message = str(error).replace(library.constructor.__name__ + "()", f"drop_in({name!r})")
        raise TypeError(message) from None
    if check_integer("num_features", configuration.channels) < 1:
        raise ValueError(f"there must be at least 1 complex channel, got {configuration.channels}")
    check_eps(configuration.eps)
    if configuration.momentum is not None:
        check_momentum(configuration.momentum)

    count = "num_features" if library.kind == "batch" else "num_channels"
    settings = {count: int(configuration.channels), **configuration.options}
    if library.children:
        paths = tuple((child,) for child in library.children)
        layer: DropIn = SplitDropIn(name, {count: settings[count], "_paths": paths})
        for child in library.children:
            layer.add_module(child, _real_norm(library, configuration))
    else:
        layer = (WhiteningDropIn if library.kind == "batch" else DropIn)(name, settings)
        _set_up(layer, library, configuration)
    layer.reset_parameters()
    return layer


def _real_norm(library: Library, configuration: Configuration) -> nn.Module:
    channels, eps, affine = int(configuration.channels), configuration.eps, configuration.affine
    if library.kind == "layer":
        return nn.LayerNorm(configuration.options["normalized_shape"], eps, affine)
    if library.kind == "instance":
        return nn.InstanceNorm2d(channels, eps, configuration.momentum, affine)  # type: ignore[arg-type]
    norm = ChildBatchNorm(channels, affine=False, track_running_stats=False)
    _set_up(norm, library, configuration)
    return norm


def _set_up(owner: nn.Module, library: Library, configuration: Configuration) -> None:
    """Give a module the settings, and tensors of zeros."""
    settings = ("momentum", "affine", "track_running_stats") if library.kind == "batch" else ()
    vars(owner).update({name: getattr(configuration, name) for name in ("eps", *settings)})
    for role, field in library.state.fields.items():
        for key in field.names:
            tensor = _new_tensor(role, field, configuration)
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


def foreign_checkpoint_error(
    state: Mapping[str, Tensor],
    own: Mapping[str, Tensor | None],
    kinds: Collection[Kind],
    prefix: str,
    version: int | None,
) -> str | None:
    """What to say if `state` is from another library's layer of these kinds, and ours has `own`."""
    shapes = {name: tensor.shape for name, tensor in own.items() if tensor is not None}
    has_our_shapes = NATIVE_FORMAT.channels(state) is not None or all(
        shapes.get(name) == tensor.shape for name, tensor in state.items()
    )
    # Where the shapes could be ours, only the version tells: theirs is torch's default of 1.
    if has_our_shapes and version != 1:
        return None
    names = [name for name, row in CONVERTIBLE.items() if row.kind in kinds and _wrote(row, state)]
    if not names:
        return None
    homes = [f"complexnorm.compat.drop_in({name!r}, ...)" for name in names if name in LIBRARIES]
    homes.append("the original model, before or after complexnorm.convert(model)")
    layer = prefix.rstrip(".") or "this layer"
    advice = (
        "comes from another library's complex norm, and means something else in "
        f"complexnorm's own. Load it into {' or '.join(homes)}."
    )
    if not has_our_shapes:
        return f"The state of {layer} {advice}"
    return (
        f"The state of {layer} has version 1. If it is from a traced or scripted module of ours, "
        f"which loses the version, load dict(state_dict) instead. Otherwise it {advice}"
    )


def _wrote(library: Library, state: Mapping[str, Tensor]) -> bool:
    if library.children:
        return {key.partition(".")[0] for key in state} == set(library.children)
    return library.state.channels(state) is not None
