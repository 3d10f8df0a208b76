"""The names and shapes under which libraries store a layer's state."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, get_args

from torch import Tensor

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

    def __init__(self, fields: Mapping[Role, Field]) -> None:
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
