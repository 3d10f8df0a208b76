"""Builds drop-ins from their originals' constructor arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import check_eps, check_integer, check_momentum
from .._layers.base import check_dtype, real_dtype, statistics_dtype
from .._libraries.constructors import Configuration
from .._libraries.state_formats import PARAMETERS, Field, Role
from .._libraries.table import LIBRARIES, CallStyle, Kind
from .base import BaseDropIn
from .children import ChildBatchNorm
from .layer import DropIn
from .per_sample import GroupNormDropIn, LayerNormDropIn
from .split import SplitDropIn
from .two_norms import TwoNormsDropIn


def names() -> list[str]:
    """The names that :func:`drop_in` knows."""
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
    arguments = library.arguments.split()
    if library.kind == "batch":
        layer_class = SplitDropIn if library.children else DropIn
        layer: BaseDropIn = without_state(
            layer_class, name, library.call_style, arguments, library.children, configuration
        )
    elif library.children:
        children = {child: _real_norm(library.kind, configuration) for child in library.children}
        return around_children(children, library.children, name, library.call_style, arguments)
    else:
        layer = per_sample_without_state(name, library.call_style, arguments, configuration)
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


def _check_configuration(configuration: Configuration) -> None:
    check_integer("num_features", configuration.channels)
    if configuration.channels < 1:
        raise ValueError(f"there must be at least 1 complex channel, got {configuration.channels}")
    check_eps(configuration.eps)
    if configuration.momentum is not None:
        check_momentum(configuration.momentum)


def _real_norm(kind: Kind, configuration: Configuration) -> nn.Module:
    _check_configuration(configuration)
    channels, eps, momentum, affine, *_ = configuration
    if kind == "layer":
        return nn.LayerNorm(configuration.options["normalized_shape"], eps, affine)
    return nn.InstanceNorm2d(channels, eps, momentum, affine)  # type: ignore[arg-type]


def around_children(
    modules: Mapping[str, nn.Module | None],
    parts: Sequence[str],
    name: str,
    call_style: CallStyle,
    arguments: Sequence[str],
    holder: str | None = None,
) -> TwoNormsDropIn:
    layer = TwoNormsDropIn(name, call_style, arguments)
    layer._modules.update(modules)
    layer._parts, layer._holder = tuple(parts), holder
    if layer._kind() == "layer":
        layer.dim = -len(layer._shape())
    return layer


def per_sample_without_state(
    name: str, call_style: CallStyle, arguments: Sequence[str], configuration: Configuration
) -> BaseDropIn:
    _check_configuration(configuration)
    has_rows = LIBRARIES[name].kind in ("layer", "rms")
    layer = (LayerNormDropIn if has_rows else GroupNormDropIn)(name, call_style, arguments)
    vars(layer).update(configuration.options, eps=configuration.eps)
    if isinstance(layer, LayerNormDropIn):
        layer.dim = -len(layer.normalized_shape)
    else:
        vars(layer)["num_channels"] = configuration.channels
    return layer


def without_state(
    layer_class: type[DropIn],
    name: str,
    call_style: CallStyle,
    arguments: Sequence[str],
    children: Sequence[str],
    configuration: Configuration,
) -> DropIn:
    _check_configuration(configuration)
    layer = layer_class(name, call_style, arguments, int(configuration.channels))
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
