"""The public function."""

from numbers import Real
from typing import TypeVar

from torch import Tensor

from .._core.call import Call, Settings, Update, present, statistic_for
from .._core.checks import check_eps, check_input, check_integer
from .normalize import normalize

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
) -> AnyForm:
    """Compute ``activation(weight (V + eps I)^(-1/2) (input - mean) + bias)`` for each channel.

    Args:
        input: A complex tensor, a tuple ``(re, im)``, or a real tensor in the given ``layout``.
        running_mean: Shape ``(C, 2)``. May be None in training.
        running_cov: Shape ``(C, 2, 2)``. May be None in training.
        weight: Shape ``(C, 2, 2)``, indexed ``[out, in]``, or ``(C, 2)`` for a diagonal.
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

    Returns:
        The result in the input's form, dtype and memory format.
    """
    check_integer("channel_dim", channel_dim)
    tensors, code, ndim, _ = check_input(input, layout, channel_dim)
    settings = Settings(
        layout=code,
        channel_dim=channel_dim % ndim,
        batch_statistics=bool(training),
        eps=check_eps(eps),
        statistic=statistic_for(whiten),
        inplace=inplace,
    )
    call = Call(tensors, settings, weight=present(weight), bias=present(bias))
    if isinstance(negative_slope, Real):
        settings.negative_slope = float(negative_slope)
    else:
        call.slope = present(negative_slope)  # type: ignore[arg-type]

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
