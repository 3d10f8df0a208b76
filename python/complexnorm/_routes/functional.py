"""The public functions."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeVar

from torch import Tensor

from .._core.call import RMS, Call, Settings, Update, present, statistic_for
from .._core.checks import (
    Input,
    check_channels,
    check_eps,
    check_form,
    check_groups,
    check_integer,
    check_normalized_shape,
)
from .._core.packing import Tensors
from .normalize import normalize
from .per_sample import check_group_sizes, group_settings, normalize_rows, row_call, row_settings

AnyForm = TypeVar("AnyForm", Tensor, tuple[Tensor, Tensor])


def complex_batch_norm(
    input: AnyForm,
    running_mean: Tensor | None,
    running_cov: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
    *,
    whiten: bool = True,
    layout: str | None = None,
    channel_dim: int = 1,
    negative_slope: float | Tensor | None = None,
    inplace: bool = False,
    circular: bool = False,
) -> AnyForm:
    """Compute ``activation(weight (V + eps I)^(-1/2) (input - mean) + bias)`` for each channel.

    Args:
        input: A complex tensor, a tuple ``(re, im)``, or a real tensor in the given ``layout``.
        running_mean: Shape ``(C, 2)``. May be None in training.
        running_cov: Shape ``(C, 2, 2)``. May be None in training.
        weight: Shape ``(C, 2, 2)``, indexed ``[out, in]``, ``(C, 2)`` for a diagonal, or
            ``(C,)`` for a real gain.
        bias: Shape ``(C, 2)``.
        training: Use the batch's statistics, and update the running ones in place. Otherwise the
            running statistics are used as constants.
        momentum: The batch's share in that update, as a number or a 0-dim tensor.
        eps: Added to the covariance's diagonal; positive.
        whiten: If False, each part is normalised on its own.
        layout: ``"last"`` for ``(N, C, ..., 2)``, or ``"halves"`` for ``(N, 2C, ...)``.
        channel_dim: The channel axis of the complex shape.
        negative_slope: None for no activation, 0 for ReLU, a number for LeakyReLU, or a tensor of
            1 or C values for PReLU.
        inplace: Overwrite the input, and let backward work from the output.
        circular: Divide by ``sqrt(tr V + eps)``, which keeps the phase, whatever ``whiten`` is.

    Returns:
        The result in the input's form, dtype and memory format.
    """
    check_integer("channel_dim", channel_dim)
    tensors, code, ndim = check_form(input, layout)
    check_channels(tensors, code, ndim, channel_dim)
    settings = Settings(
        layout=code,
        channel_dim=channel_dim % ndim,
        batch_statistics=bool(training),
        eps=check_eps(eps),
        statistic=statistic_for(whiten, circular),
        inplace=inplace,
    )
    call = Call(tensors, settings, weight=present(weight), bias=present(bias))
    _set_slope(call, negative_slope)
    if running_mean is not None and running_cov is not None:
        call.running_mean, call.running_cov = (running_mean,), (running_cov,)
        if training:
            call.update = Update(momentum)  # type: ignore[arg-type]
    elif not training or running_mean is not None or running_cov is not None:
        missing = "running_mean" if running_mean is None else "running_cov"
        raise ValueError(
            f"{missing} must be a tensor, got None: only training=True can do without running "
            "statistics, and then without both"
        )
    return normalize(call)  # type: ignore[return-value]


def complex_group_norm(
    input: AnyForm,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    whiten: bool = True,
    circular: bool = False,
    layout: str | None = None,
    channel_dim: int = 1,
    negative_slope: float | Tensor | None = None,
) -> AnyForm:
    """Normalise each group of adjacent channels in each entry of the batch, which is axis 0.

    ``num_groups`` must divide the C complex channels, and C itself gives instance norm. The other
    arguments are those of :func:`complex_batch_norm`.
    """
    check_integer("channel_dim", channel_dim)
    tensors, code, ndim = check_form(input, layout)
    members = check_groups(num_groups, check_channels(tensors, code, ndim, channel_dim))
    check_group_sizes(tensors, code, num_groups)
    statistic = statistic_for(whiten, circular)
    settings = group_settings(code, channel_dim % ndim, eps, statistic, max(members, 1))
    call = Call(tensors, settings, weight=present(weight), bias=present(bias))
    _set_slope(call, negative_slope)
    return normalize(call)  # type: ignore[return-value]


def complex_layer_norm(
    input: AnyForm,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    whiten: bool = True,
    circular: bool = False,
    layout: str | None = None,
) -> AnyForm:
    """Normalise over the last axes, whose complex shape P is ``normalized_shape``.

    ``weight`` has shape ``(*P, 2, 2)``, ``(*P, 2)`` or P, and ``bias`` has shape ``(*P, 2)``.
    ``layout="halves"`` splits the first axis of P. The other arguments are those of
    :func:`complex_batch_norm`.
    """
    statistic = statistic_for(whiten, circular)
    return _row_norm(input, normalized_shape, weight, bias, eps, statistic, layout)  # type: ignore[no-any-return]


def complex_rms_norm(
    input: AnyForm,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    layout: str | None = None,
) -> AnyForm:
    """Compute ``weight input / sqrt(mean(|input|^2) + eps)``, with the mean over the last axes.

    The arguments are those of :func:`complex_layer_norm`.
    """
    return _row_norm(input, normalized_shape, weight, None, eps, RMS, layout)  # type: ignore[no-any-return]


def _row_norm(
    input: Input,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    statistic: int,
    layout: str | None,
) -> Any:
    shape = check_normalized_shape(normalized_shape)

    def describe(rows: Tensors, code: int, channel_dim: int) -> Call:
        settings = row_settings(code, channel_dim, eps, statistic)
        return row_call(rows, settings, shape, present(weight), present(bias))

    return normalize_rows(input, layout, shape, describe, normalize)


def _set_slope(call: Call, negative_slope: float | Tensor | None) -> None:
    if isinstance(negative_slope, Real):
        call.settings.negative_slope = float(negative_slope)
    else:
        call.slope = present(negative_slope)  # type: ignore[arg-type]
