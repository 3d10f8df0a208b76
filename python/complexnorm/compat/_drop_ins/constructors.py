"""The libraries' constructors: their arguments and defaults, reduced to one configuration."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.types import Device

from ..._core.checks import check_count, check_groups, check_integer, check_normalized_shape


class Configuration(NamedTuple):
    channels: int  # in a layer or RMS norm, the values of a row
    eps: float
    momentum: float | None
    affine: bool
    track_running_stats: bool
    without: tuple[str, ...] = ()  # roles that are left out beyond those two switches
    options: Mapping[str, Any] = {}  # further attributes of the layer
    device: Device = None
    dtype: torch.dtype | None = None


def _half(name: str, size: int) -> int:
    check_integer(name, size)
    if size % 2:
        raise ValueError(f"{name} counts real and imaginary parts, so it must be even, got {size}")
    return size // 2


def common(
    num_features: int,
    eps: float = 1e-5,
    momentum: float | None = 0.1,
    affine: bool = True,
    track_running_stats: bool = True,
) -> Configuration:
    return Configuration(num_features, eps, momentum, affine, track_running_stats)


def untracked(
    num_features: int,
    eps: float = 1e-5,
    momentum: float | None = 0.1,
    affine: bool = True,
    track_running_stats: bool = False,
) -> Configuration:
    return Configuration(num_features, eps, momentum, affine, track_running_stats)


def real_batch_norm(
    num_features: int,
    eps: float = 1e-5,
    momentum: float | None = 0.1,
    affine: bool = True,
    track_running_stats: bool = True,
    device: Device = None,
    dtype: torch.dtype | None = None,
    *,
    bias: bool = True,
) -> Configuration:
    configuration = Configuration(num_features, eps, momentum, affine, track_running_stats)
    return configuration._replace(without=() if bias else ("bias",), device=device, dtype=dtype)


def dccrn(
    num_features: int,
    eps: float = 1e-5,
    momentum: float | None = 0.1,
    affine: bool = True,
    track_running_stats: bool = True,
    complex_axis: int = 1,
) -> Configuration:
    check_integer("complex_axis", complex_axis)
    configuration = Configuration(
        _half("num_features", num_features), eps, momentum, affine, track_running_stats
    )
    return configuration._replace(options={"complex_axis": complex_axis})


def torchcvnn(
    num_features: int,
    eps: float = 1e-5,
    momentum: float | None = 0.1,
    affine: bool = True,
    track_running_stats: bool = True,
    device: Device = None,
    cdtype: torch.dtype = torch.complex64,
) -> Configuration:
    if not (isinstance(cdtype, torch.dtype) and cdtype.is_complex):
        raise TypeError(f"cdtype must be a complex torch.dtype, got {cdtype!r}")
    configuration = Configuration(num_features, eps, momentum, affine, track_running_stats)
    return configuration._replace(device=device, dtype=cdtype)


def speechbrain(
    input_shape: Sequence[int] | None = None,
    input_size: int | None = None,
    dim: int = -1,
    eps: float = 1e-4,
    momentum: float | None = 0.1,
    scale: bool = True,
    center: bool = True,
    track_running_stats: bool = True,
) -> Configuration:
    check_integer("dim", dim)
    if input_size is not None:
        channels = _half("input_size", input_size)
    elif input_shape is not None:
        channels = _half(f"input_shape[{dim}]", input_shape[dim])
    else:
        raise ValueError("input_shape or input_size must be given, got neither")
    without = (() if scale else ("weight", "cov")) + (() if center else ("bias", "mean"))
    options = {"dim": dim, "scale": scale, "center": center, "num_complex_features": channels}
    return Configuration(channels, eps, momentum, True, track_running_stats, without, options)


def speechbrain_layer(
    input_shape: Sequence[int] | None = None,
    input_size: int | None = None,
    dim: int = -1,
    eps: float = 1e-4,
    scale: bool = True,
    center: bool = True,
) -> Configuration:
    return speechbrain(input_shape, input_size, dim, eps, None, scale, center, False)


def complextorch_group(
    num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
) -> Configuration:
    check_groups(num_groups, check_count("num_channels", num_channels))
    options = {"num_groups": num_groups, "num_channels": num_channels, "affine": affine}
    return Configuration(num_channels, eps, None, affine, False, options=options)


def complextorch_layer(
    normalized_shape: int | Sequence[int], *, eps: float = 1e-5, elementwise_affine: bool = True
) -> Configuration:
    shape = check_normalized_shape(normalized_shape)
    options = {"normalized_shape": shape, "elementwise_affine": elementwise_affine}
    return Configuration(math.prod(shape), eps, None, elementwise_affine, False, options=options)


def complexnn_layer(
    num_features: int | Sequence[int], eps: float = 1e-5, elementwise_affine: bool = False
) -> Configuration:
    return complextorch_layer(num_features, eps=eps, elementwise_affine=elementwise_affine)


def d2former_instance(
    num_features: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = False
) -> Configuration:
    return Configuration(num_features, eps, momentum, affine, False)


def ifairy_rms(hidden_size: int, eps: float = 1e-6) -> Configuration:
    return complextorch_layer(hidden_size, eps=eps)
