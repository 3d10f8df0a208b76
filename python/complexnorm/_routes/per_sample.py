"""Makes the calls of the norms that never pool over the batch: group, instance, layer and RMS."""

from collections.abc import Callable

from torch import Tensor

from .._core.call import COMPLEX_OR_PAIR, GROUP, HALVES, LAST, ROWS, Call, Settings
from .._core.checks import Input, check_dense, check_eps, check_form
from .._core.packing import Packings, Tensors

Describe = Callable[[Tensors, int, int], Call]  # given the input, its layout and its channel axis


def group_settings(
    layout: int, channel_dim: int, eps: float, statistic: int, set_channels: int
) -> Settings:
    if channel_dim == 0:
        raise ValueError("channel_dim must not be the batch's axis, which is 0")
    return Settings(
        layout,
        channel_dim,
        batch_statistics=True,
        eps=check_eps(eps),
        statistic=statistic,
        pooling=GROUP,
        set_channels=set_channels,
    )


def row_settings(layout: int, channel_dim: int, eps: float, statistic: int) -> Settings:
    return Settings(
        layout,
        channel_dim,
        batch_statistics=True,
        eps=check_eps(eps),
        statistic=statistic,
        pooling=ROWS,
    )


def count_values(input: Tensors, layout: int) -> int:
    """The number of complex values."""
    return input[0].numel() // (1 if layout == COMPLEX_OR_PAIR else 2)


def check_group_sizes(input: Tensors, layout: int, num_groups: int) -> None:
    """As torch does, refuse one value in each group only if the batch has one entry."""
    if count_values(input, layout) == num_groups:
        raise ValueError(
            f"Expected more than 1 value per group, got input of shape {tuple(input[0].shape)}"
        )


def check_row(x: Tensor, layout: int, shape: tuple[int, ...]) -> None:
    """Whether the complex shape of x ends in `shape`."""
    expected = (*shape, 2) if layout == LAST else shape
    if layout == HALVES:
        expected = (2 * shape[0], *shape[1:])
    if x.shape[-len(expected) :] != expected:
        raise ValueError(
            f"input must end in the axes {expected} for normalized_shape={shape}, got shape "
            f"{tuple(x.shape)}"
        )


def normalize_rows(
    input: Input,
    layout: str | None,
    shape: tuple[int, ...],
    describe: Describe,
    run: Callable[[Call], Input],
) -> Input:
    """Runs a call whose channels are the flattened last axes, which must have `shape`."""
    tensors, code, ndim = check_form(input, layout)
    x = tensors[0]
    check_dense(tensors)
    check_row(x, code, shape)
    # The result takes the input's strides, and should be contiguous as torch's is. A drop-in that
    # has moved the parts' axis to the end will move it back, and so needs those strides kept.
    has_moved_parts = code == LAST and x.stride(-2) == 1
    if not has_moved_parts:
        tensors = tuple([part.contiguous() for part in tensors])
    first = ndim - len(shape)
    if first > 0 and len(shape) == 1:
        return run(describe(tensors, code, first))
    rows = tuple([part.flatten(first, ndim - 1).unsqueeze(0) for part in tensors])
    y = run(describe(rows, code, first + 1))
    return y.reshape_as(x) if isinstance(y, Tensor) else (y[0].reshape_as(x), y[1].reshape_as(x))


def row_call(
    rows: Tensors,
    settings: Settings,
    shape: tuple[int, ...],
    weight: Tensors,
    bias: Tensors,
    packings: Packings | None = None,
) -> Call:
    """Flattens the parameters' axes of `shape`: the first ones, or with `packings` the last."""
    if len(shape) > 1 and packings is not None:
        weight = tuple([tensor.flatten(-len(shape)) for tensor in weight])
        bias = tuple([tensor.flatten(-len(shape)) for tensor in bias])
    elif len(shape) > 1:
        weight = tuple([_flat("weight", tensor, shape, [(2, 2), (2,), ()]) for tensor in weight])
        bias = tuple([_flat("bias", tensor, shape, [(2,)]) for tensor in bias])
    return Call(rows, settings, weight=weight, bias=bias, packings=packings)


def _flat(
    name: str, tensor: Tensor, row: tuple[int, ...], entries: list[tuple[int, ...]]
) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    shapes = [row + each for each in entries]
    if not any(tensor.shape == shape for shape in shapes):
        raise ValueError(
            f"{name} must have shape {' or '.join(map(str, shapes))} to match normalized_shape, "
            f"got {tuple(tensor.shape)}"
        )
    return tensor.flatten(0, len(row) - 1)
