"""The ways in which other libraries' layers take their input, and return their output."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._core.call import COMPLEX_OR_PAIR, HALVES, LAST
from ..._core.containers import is_pair_object


class Style(NamedTuple):
    """A call style."""

    layout: int  # of the input form that it becomes
    box: str = ""  # what holds two parts: two "arguments", a "list", a "tuple" or an "object"
    axis: int | None = None  # that holds the parts, where that is not the layout's own
    is_halved: bool = False  # whether the parts are the halves of that axis, and not stacked


# Pickles hold these names.
STYLES = {
    "complex": Style(COMPLEX_OR_PAIR),
    "halves": Style(HALVES),
    "last": Style(LAST),
    "pair": Style(COMPLEX_OR_PAIR, "arguments"),
    "list": Style(COMPLEX_OR_PAIR, "list"),
    "tuple": Style(COMPLEX_OR_PAIR, "tuple"),
    "object": Style(COMPLEX_OR_PAIR, "object"),
    **{f"axis {axis}": Style(LAST, axis=axis) for axis in range(3)},
    "batch halves": Style(LAST, axis=0, is_halved=True),
    "channel halves": Style(LAST, axis=1, is_halved=True),
}


def bind(names: Sequence[str], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Give all arguments by position, for a forward whose parameters have these names."""
    rest = names[len(args) :]
    if len(args) > len(names) or set(kwargs) != set(rest):
        raise TypeError(
            f"this layer is called as layer({', '.join(names)}), "
            f"got {len(args)} positional arguments and the keywords {list(kwargs)}"
        )
    return (*args, *[kwargs[name] for name in rest])


def call_in_style(style: Style, args: tuple[Any, ...], normalize: Callable[[Any], Any]) -> Any:
    """Run `normalize`, which takes and returns the style's input form, on a layer's arguments.

    Those may be proxies of torch.fx, which are neither tensors nor tuples.
    """
    if style.box == "arguments":
        return normalize(args)
    (input,) = args
    if style.box == "object" and is_pair_object(input):
        return type(input)(*normalize((input.real, input.imag)))
    if style.box in ("list", "tuple"):
        re, im = input
        output = normalize((re, im))
        return list(output) if style.box == "list" else output
    axis = style.axis
    if axis is None:
        return normalize(input)
    if style.is_halved:
        if isinstance(input, Tensor) and 0 in input.stride():
            input = input.contiguous()  # or joining the output's halves might take a copy
        input = input.unflatten(axis, (2, -1))
    # The kernels take any strides and keep them, so neither move copies.
    output = normalize(input.movedim(axis, -1)).movedim(-1, axis)
    return output.flatten(axis, axis + 1) if style.is_halved else output
