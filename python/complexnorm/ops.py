"""The functional interface."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor

from ._core.call import (
    GROUP,
    RMS,
    ROWS,
    Form,
    Spec,
    State,
    Update,
    channels_of,
    present,
    statistic_for,
)
from ._core.checks import (
    check_eps,
    check_groups,
    check_integer,
    check_layout,
    check_normalized_shape,
    describe,
)
from ._core.forms import check_group_sizes, check_input
from ._core.packing import Tensors
from ._dispatch.mod_relu import check_and_run
from ._dispatch.normalize import normalize

__all__ = [
    "complex_batch_norm",
    "complex_group_norm",
    "complex_layer_norm",
    "complex_rms_norm",
    "mod_relu",
]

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
            ``(C,)`` for a real or a complex gain.
        bias: Shape ``(C, 2)``, or complex of shape ``(C,)``.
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

    Example:
        >>> z = torch.randn(8, 4, 100, dtype=torch.complex64)
        >>> white = cn.ops.complex_batch_norm(3 * z + 1, None, None, training=True)
        >>> round(white.real.var().item(), 2)
        1.0
    """
    form = Form(check_layout(layout), check_integer("channel_dim", channel_dim))
    tracks = running_mean is not None and running_cov is not None
    if not (tracks or (training and running_mean is running_cov)):
        missing = "running_mean" if running_mean is None else "running_cov"
        raise ValueError(
            f"{missing} must be a tensor, got None: only training=True can do without running "
            "statistics, and then without both"
        )
    update = Update(momentum) if training and tracks else None
    statistic = statistic_for(whiten, circular)
    spec = Spec(
        check_eps(eps), statistic, batch_statistics=bool(training), update=update, inplace=inplace
    )
    state = State(*_real_parameters(weight, bias), present(running_mean), present(running_cov))
    return normalize(input, form, *_with_slope(spec, state, negative_slope))  # type: ignore[return-value]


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

    Example:
        >>> z = torch.randn(8, 4, 100, dtype=torch.complex64)
        >>> round(cn.ops.complex_group_norm(3 * z + 1, 2).real.var().item(), 2)
        1.0
    """
    form = Form(check_layout(layout), check_integer("channel_dim", channel_dim))
    parts, found = check_input(input, form)
    members = check_groups(num_groups, channels_of(parts, found))
    check_group_sizes(parts, found.layout, num_groups)
    spec = Spec(check_eps(eps), statistic_for(whiten, circular), GROUP, max(members, 1))
    state = State(*_real_parameters(weight, bias))
    return normalize(input, form, *_with_slope(spec, state, negative_slope))  # type: ignore[return-value]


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
    Either may also be complex, of shape P.
    ``layout="halves"`` splits the first axis of P. The other arguments are those of
    :func:`complex_batch_norm`.

    Example:
        >>> z = torch.randn(8, 4, 100, dtype=torch.complex64)
        >>> round(cn.ops.complex_layer_norm(3 * z + 1, 100).real.var().item(), 2)
        1.0
    """
    form = Form(check_layout(layout), -1, row=check_normalized_shape(normalized_shape))
    spec = Spec(check_eps(eps), statistic_for(whiten, circular), ROWS)
    return normalize(input, form, spec, State(*_real_parameters(weight, bias, form.row)))  # type: ignore[return-value]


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

    Example:
        >>> z = torch.randn(8, 4, 100, dtype=torch.complex64)
        >>> round(cn.ops.complex_rms_norm(3 * z, 100).abs().square().mean().item(), 2)
        1.0
    """
    form = Form(check_layout(layout), -1, row=check_normalized_shape(normalized_shape))
    state = State(*_real_parameters(weight, None, form.row))
    return normalize(input, form, Spec(check_eps(eps), RMS, ROWS), state)  # type: ignore[return-value]


def mod_relu(
    input: AnyForm, bias: Tensor, *, layout: str | None = None, channel_dim: int = 1
) -> AnyForm:
    """Compute ``max(0, abs(z) + bias) z / abs(z)``. At z = 0 the output and the gradients are 0.

    ``bias`` is real, of shape ``(1,)`` or ``(C,)``. The other arguments are those of
    :func:`complex_batch_norm`.

    Example:
        >>> cn.ops.mod_relu(torch.tensor([0.5j, 3j]), torch.tensor([-1.0])).tolist()
        [0j, 2j]
    """
    form = Form(check_layout(layout), check_integer("channel_dim", channel_dim))
    return check_and_run(input, form, bias)  # type: ignore[return-value]


def _real_parameters(
    weight: Tensor | None, bias: Tensor | None, row: tuple[int, ...] | None = None
) -> tuple[Tensors, Tensors]:
    """Turn a complex weight into matrices, and a complex bias into vectors."""
    if (z := _parts_if_complex("weight", weight, row)) is not None:
        re, im = z.unbind(-1)
        weight = torch.stack((re, -im, im, re), -1).unflatten(-1, (2, 2))
    if (z := _parts_if_complex("bias", bias, row)) is not None:
        bias = z
    return present(weight), present(bias)


def _parts_if_complex(name: str, value: object, row: tuple[int, ...] | None) -> Tensor | None:
    if not (isinstance(value, Tensor) and value.is_complex()):
        return None
    if value.shape != row if row else value.ndim != 1:
        raise ValueError(f"a complex {name} must have shape {row or '(C,)'}, got {describe(value)}")
    return torch.view_as_real(value.resolve_conj())


def _with_slope(spec: Spec, state: State, slope: Any) -> tuple[Spec, State]:
    if isinstance(slope, Real):
        return spec._replace(negative_slope=float(slope)), state
    return spec, state if slope is None else state._replace(slope=(slope,))
