"""Makes the calls of the norms that never pool over the batch: group, instance, layer and RMS."""

from collections.abc import Callable

from torch import Tensor

from .._core.call import COMPLEX_OR_PAIR, GROUP, HALVES, LAST, ROWS, Call, Settings
from .._core.checks import Input, check_eps, check_form
from .._core.packing import NATIVE, Tensors

Describe = Callable[[Tensors, int, int], Call]  # given the input, its layout and its channel axis


def group_settings(
    layout: int, channel_dim: int, eps: float, statistic: int, set_channels: int
) -> Settings:
    if channel_dim == 0:
        raise ValueError("channel_dim must not be the batch's axis, which is 0")
    return Settings(layout, channel_dim, True, check_eps(eps), statistic, GROUP, set_channels)


def row_settings(layout: int, channel_dim: int, eps: float, statistic: int) -> Settings:
    return Settings(layout, channel_dim, True, check_eps(eps), statistic, ROWS)


def count_values(input: Tensors, layout: int) -> int:
    """Complex ones."""
    return input[0].numel() // (1 if layout == COMPLEX_OR_PAIR else 2)


def check_group_sizes(input: Tensors, layout: int, num_groups: int) -> None:
    """torch's group norm refuses this case, and no other with one value in each group."""
    if count_values(input, layout) == num_groups:
        raise ValueError(
            f"Expected more than 1 value per group, got input of shape {tuple(input[0].shape)}"
        )


def stored_shape(shape: tuple[int, ...], layout: int) -> tuple[int, ...]:
    """The last axes of a tensor whose complex shape ends in `shape`."""
    if layout == HALVES:
        return (2 * shape[0], *shape[1:])
    return (*shape, 2) if layout == LAST else shape


def normalize_rows(
    input: Input,
    layout: str | None,
    shape: tuple[int, ...],
    describe: Describe,
    run: Callable[[Call], Input],
) -> Input:
    """Runs a call whose channels are the flattened last axes, which must have `shape`."""
    tensors, code, ndim = check_form(input, layout)
    x, expected = tensors[0], stored_shape(shape, code)
    if x.shape[-len(expected) :] != expected:
        raise ValueError(
            f"input must end in the axes {expected} for normalized_shape={shape}, got shape "
            f"{tuple(x.shape)}"
        )
    # The result is then contiguous, as that of torch's layer norm is. Parts that are stacked along
    # an earlier axis stay so.
    if code != LAST or x.stride(-2) != 1:
        tensors = tuple([part.contiguous() for part in tensors])
    first = ndim - len(shape)
    if first > 0 and len(shape) == 1:
        return run(describe(tensors, code, first))
    rows = tuple([part.flatten(first, ndim - 1).unsqueeze(0) for part in tensors])
    y = run(describe(rows, code, first + 1))
    return y.reshape_as(x) if isinstance(y, Tensor) else (y[0].reshape_as(x), y[1].reshape_as(x))


def along_row(name: str, stored: Tensors, shape: tuple[int, ...], packing: int = NATIVE) -> Tensors:
    """A parameter, with its axes of `shape` flattened. They come first only in native packing."""
    if len(shape) == 1 or not stored:
        return stored
    for tensor in stored:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        first = 0 if packing == NATIVE else tensor.ndim - len(shape)
        if tensor.shape[first : first + len(shape)] != shape:
            raise ValueError(
                f"{name} must have the axes of normalized_shape={shape}, got shape "
                f"{tuple(tensor.shape)}"
            )
    return tuple([tensor.flatten(first, first + len(shape) - 1) for tensor in stored])
