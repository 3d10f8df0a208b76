"""How other libraries' layers store their state, and how they are called."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from torch import Tensor

from ..._core.call import COMPLEX_OR_PAIR, HALVES, LAST
from ..._core.checks import is_pair_object
from ..._core.packing import Packing, Packings
from ..._layers.running import COUNTER

Role = Literal["weight", "bias", "mean", "cov", "counter"]
ROLES: tuple[Role, ...] = get_args(Role)
PARAMETERS: tuple[Role, ...] = ("weight", "bias")
Names = tuple[tuple[str, ...], ...]  # of the tensors of each role, as its packing takes them


class Field(NamedTuple):
    """The stored tensors of one role, all of one shape."""

    names: tuple[str, ...]  # in the order of the state dict
    entries: tuple[str, ...]  # the same, in the order that the packing takes them
    shape: Callable[[int], tuple[int, ...]]  # given the number of channels
    packing: int

    @property
    def is_complex(self) -> bool:
        return self.packing == Packing.COMPLEX

    def fits(self, tensor: Tensor, channels: int) -> bool:
        return tensor.shape == self.shape(channels) and tensor.is_complex() == self.is_complex


class StateFormat:
    """A library's fields, in the order of its state dict."""

    def __init__(self, fields: dict[Role, Field]) -> None:
        self.fields = fields
        self.names: Names = tuple(fields[role].entries if role in fields else () for role in ROLES)
        packings = {role: field.packing for role, field in fields.items()}
        self.packings = Packings(*(packings.get(role, Packing.NATIVE) for role in ROLES[:4]))

    def only(self, *roles: Role) -> "StateFormat":
        return StateFormat({role: self.fields[role] for role in roles})

    def channels(self, state: Mapping[str, Tensor]) -> int | None:
        """The number of channels at which every tensor of `state` is one of this format's."""
        fields = {name: field for field in self.fields.values() for name in field.names}
        if not state.keys() <= fields.keys():
            return None
        sizes = {size for tensor in state.values() for size in tensor.shape}
        for channels in sizes | {size // 2 for size in sizes}:
            if all(fields[name].fits(tensor, channels) for name, tensor in state.items()):
                return channels
        return None


def _one(name: str, shape: Callable[[int], tuple[int, ...]], packed: int = Packing.NATIVE) -> Field:
    return Field((name,), (name,), shape, packed)


def _separate(names: str, entries: str | None = None) -> Field:
    return Field(
        tuple(names.split()), tuple((entries or names).split()), lambda c: (c,), Packing.SEPARATE
    )


_COUNTER = _one(COUNTER, lambda c: ())

NATIVE_FORMAT = StateFormat(
    {
        "weight": _one("weight", lambda c: (c, 2, 2)),
        "bias": _one("bias", lambda c: (c, 2)),
        "mean": _one("running_mean", lambda c: (c, 2)),
        "cov": _one("running_cov", lambda c: (c, 2, 2)),
        "counter": _COUNTER,
    }
)
SEPARATE = StateFormat(
    {
        "weight": _separate("Wrr Wri Wii"),
        "bias": _separate("Br Bi"),
        "mean": _separate("RMr RMi"),
        "cov": _separate("RVrr RVri RVii"),
        "counter": _COUNTER,
    }
)
THREE_COLUMNS = StateFormat(
    {
        "weight": _one("weight", lambda c: (c, 3), Packing.COLUMNS),
        "bias": _one("bias", lambda c: (c, 2)),
        "mean": _one("running_mean", lambda c: (c,), Packing.COMPLEX),
        "cov": _one("running_covar", lambda c: (c, 3), Packing.COLUMNS),
        "counter": _COUNTER,
    }
)
THREE_COLUMNS_REAL_MEAN = StateFormat(THREE_COLUMNS.fields | {"mean": NATIVE_FORMAT.fields["mean"]})
COMPLEX_VECTORS = StateFormat(
    {
        "weight": _one("weight", lambda c: (c, 2, 2)),
        "bias": _one("bias", lambda c: (c,), Packing.COMPLEX),
        "mean": _one("running_mean", lambda c: (c,), Packing.COMPLEX),
        "cov": _one("running_var", lambda c: (c, 2, 2)),
        "counter": _COUNTER,
    }
)
MATRIX_AXES_FIRST = StateFormat(
    {
        "weight": _one("weight", lambda c: (2, 2, c), Packing.TRANSPOSED),
        "bias": _one("bias", lambda c: (2, c), Packing.TRANSPOSED),
        "mean": _one("running_mean", lambda c: (2, c), Packing.TRANSPOSED),
        "cov": _one("running_var", lambda c: (2, 2, c), Packing.TRANSPOSED),
        "counter": _COUNTER,
    }
)
GAMMA_BETA = StateFormat(
    {
        "weight": _separate("gamma_rr gamma_ii gamma_ri", "gamma_rr gamma_ri gamma_ii"),
        "bias": _one("beta", lambda c: (2 * c,), Packing.HALVES),
        "counter": _COUNTER,
        "cov": _separate("moving_Vrr moving_Vii moving_Vri", "moving_Vrr moving_Vri moving_Vii"),
        "mean": _one("moving_mean", lambda c: (2 * c,), Packing.HALVES),
    }
)
DIAGONAL_WEIGHT = StateFormat({"weight": _separate("weight_real weight_imag")})
# Each of two children holds these names, so every role has two tensors.
PER_PART = StateFormat(
    {
        "weight": _separate("weight"),
        "bias": _separate("bias"),
        "mean": _separate("running_mean"),
        "cov": _separate("running_var"),
        "counter": _COUNTER,
    }
)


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
