"""The table: what each library's layer computes, stores and is called with."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.types import Device

from ..._core.call import Conventions, Kind
from ..._core.checks import check_count, check_groups, check_integer, check_normalized_shape
from .formats import (
    COMPLEX_VECTORS,
    DIAGONAL_WEIGHT,
    GAMMA_BETA,
    MATRIX_AXES_FIRST,
    PARAMETERS,
    PER_PART,
    SEPARATE,
    THREE_COLUMNS,
    THREE_COLUMNS_REAL_MEAN,
    StateFormat,
)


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


class Library(NamedTuple):
    state: StateFormat
    conventions: Conventions
    call_style: str  # a key of styles.STYLES
    arguments: str  # the names of those of forward
    constructor: Callable[..., Configuration] = common
    options: tuple[str, ...] = ()  # the attributes that its constructor adds
    weight: float = 1.0  # initially, on the diagonal
    weight_spread: float = 0.0  # the off-diagonal starts uniform within this
    variance: float = 1.0  # initially
    counts: bool = True  # whether num_batches_tracked moves
    children: tuple[str, ...] = ()  # the names of a split layer's two real norms
    kind: Kind = "batch"


_BIASED = Conventions(running_unbiased=False)
_EPS_STORED = Conventions(running_unbiased=False, eps_in_running=True, eps_in_eval=False)
_EPS_TWICE = Conventions(eps_in_running=True)
_UNBIASED = Conventions(batch_unbiased=True)
_ROOT_TWO, _ROOT_HALF = math.sqrt(2), math.sqrt(0.5)
_SPEECHBRAIN_OPTIONS = ("dim", "scale", "center", "num_complex_features")
_COMPLEXTORCH_LAYER = Library(
    MATRIX_AXES_FIRST.only(*PARAMETERS),
    Conventions(),
    "complex",
    "input",
    complextorch_layer,
    ("normalized_shape", "elementwise_affine"),
    weight=_ROOT_HALF,
    kind="layer",
)


def _split(children: str, call_style: str, argument: str, like_torch: bool = False) -> Library:
    constructor = real_batch_norm if like_torch else common
    return Library(
        PER_PART, Conventions(), call_style, argument, constructor, children=tuple(children.split())
    )


# Pickles hold these names.
LIBRARIES = {
    "se_dcunet": Library(SEPARATE, _BIASED, "pair", "xr xi", weight_spread=0.9),
    "dccrn": Library(
        SEPARATE,
        _BIASED,
        "halves",
        "inputs",
        dccrn,
        ("complex_axis",),
        weight_spread=0.9,
    ),
    "espnet_dcunet": Library(SEPARATE, _BIASED, "complex", "x", untracked, weight_spread=0.9),
    "complexpytorch": Library(
        THREE_COLUMNS, _EPS_TWICE, "complex", "input", weight=_ROOT_TWO, variance=_ROOT_TWO
    ),
    "torchcvnn": Library(
        COMPLEX_VECTORS,
        _UNBIASED,
        "complex",
        "z",
        torchcvnn,
        weight=_ROOT_HALF,
        variance=_ROOT_HALF,
        counts=False,
    ),
    "cplxmodule": Library(MATRIX_AXES_FIRST, _EPS_STORED, "object", "input"),
    "complextorch": Library(MATRIX_AXES_FIRST, _EPS_STORED, "complex", "input", weight=_ROOT_HALF),
    "speechbrain": Library(
        GAMMA_BETA,
        _EPS_STORED,
        "halves",
        "input",
        speechbrain,
        _SPEECHBRAIN_OPTIONS,
        weight=_ROOT_HALF,
        variance=_ROOT_HALF,
    ),
    "asteroid": _split("re_module im_module", "complex", "x", like_torch=True),
    "frcrn": _split("bn_re bn_im", "last", "x", like_torch=True),
    "pheepa_dcunet": _split("real_b im_b", "last", "x"),
    "complexnn": _split("real_bn imag_bn", "complex", "inp"),
    "complexpytorch_naive": _split("bn_r bn_i", "complex", "input"),
    "complextorch_naive": _split("bn_r bn_i", "complex", "input"),
    "complextorch_layer": _COMPLEXTORCH_LAYER,
    "complextorch_group": _COMPLEXTORCH_LAYER._replace(
        kind="group",
        constructor=complextorch_group,
        options=("num_groups", "num_channels", "affine"),
    ),
    "complextorch_rms": _COMPLEXTORCH_LAYER._replace(
        kind="rms", state=MATRIX_AXES_FIRST.only("weight")
    ),
    # In spite of its name, it pools each channel on its own.
    "speechbrain_layer": Library(
        GAMMA_BETA.only(*PARAMETERS),
        Conventions(),
        "halves",
        "input",
        speechbrain_layer,
        _SPEECHBRAIN_OPTIONS,
        weight=_ROOT_HALF,
        kind="instance",
    ),
    "complexnn_layer": _split("real_norm imag_norm", "complex", "inp")._replace(
        kind="layer", constructor=complexnn_layer
    ),
    "d2former_instance": _split("in_r in_i", "last", "x")._replace(
        kind="instance", constructor=d2former_instance
    ),
    "ifairy_rms": Library(
        DIAGONAL_WEIGHT,
        Conventions(),
        "pair",
        "hidden_states_real hidden_states_imag",
        ifairy_rms,
        ("normalized_shape",),
        kind="rms",
    ),
}
# `convert` also knows complexPyTorch's layer from before torch had complex tensors, which lives on
# in pasted copies. It has no drop-in.
CONVERTIBLE = LIBRARIES | {
    "early complexpytorch": LIBRARIES["complexpytorch"]._replace(
        state=THREE_COLUMNS_REAL_MEAN, call_style="pair"
    )
}
