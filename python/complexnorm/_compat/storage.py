"""How libraries store a layer's state, and how it maps onto the shapes that our ops take.

Those are (C, 2) for a vector or a diagonal weight, and (C, 2, 2) for a matrix.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Role = Literal["weight", "bias", "mean", "cov", "counter"]
PARAMETERS: tuple[Role, ...] = ("weight", "bias")
COUNTER = "num_batches_tracked"


class Field:
    """The stored tensors of one role, all of one shape."""

    is_complex = False

    def __init__(self, names: str, shape: Callable[[int], tuple[int, ...]]) -> None:
        self.names = names.split()
        self.shape = shape

    def read(self, stored: Sequence[Tensor]) -> Tensor:
        """The value in our shape."""
        return stored[0]

    def write_back(self, stored: Sequence[Tensor], value: Tensor) -> None:
        """Store what `read` gave, after it was changed in place."""

    def fits(self, tensor: Tensor, channels: int) -> bool:
        return tensor.shape == self.shape(channels) and tensor.is_complex() == self.is_complex


class Viewed(Field):
    """One tensor, of which our shape is a view."""

    def __init__(
        self, name: str, shape: Callable[[int], tuple[int, ...]], view: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(name, shape)
        self.view = view

    def read(self, stored: Sequence[Tensor]) -> Tensor:
        return self.view(stored[0])


class ComplexVector(Viewed):
    is_complex = True

    def __init__(self, name: str) -> None:
        super().__init__(name, lambda c: (c,), torch.view_as_real)


class Entries(Field):
    """A vector of C values for each entry. `picks` numbers the vector behind each of ours.

    A vector that is picked twice ties two entries, and gets the sum of their gradients.
    """

    def __init__(self, names: str, picks: tuple[int, ...] = (0, 1)) -> None:
        super().__init__(names, lambda c: (c,))
        self.picks = picks
        self.places = [picks.index(vector) for vector in range(max(picks) + 1)]

    def vectors(self, stored: Sequence[Tensor]) -> Sequence[Tensor]:
        return stored

    def read(self, stored: Sequence[Tensor]) -> Tensor:
        vectors = self.vectors(stored)
        entries = torch.stack([vectors[pick] for pick in self.picks], 1)
        return entries if len(self.picks) == 2 else entries.view(-1, 2, 2)

    def write_back(self, stored: Sequence[Tensor], value: Tensor) -> None:
        entries = value.flatten(1).unbind(1)
        for vector, place in zip(self.vectors(stored), self.places, strict=True):
            vector.copy_(entries[place])


class Columns(Entries):
    """A symmetric matrix as the columns rr, ii, ri of one tensor."""

    def __init__(self, name: str) -> None:
        super().__init__(name, (0, 2, 2, 1))
        self.shape = lambda c: (c, 3)

    def vectors(self, stored: Sequence[Tensor]) -> Sequence[Tensor]:
        return stored[0].unbind(1)


class Copies(Field):
    """The same value, stored several times."""

    def write_back(self, stored: Sequence[Tensor], value: Tensor) -> None:
        for copy in stored[1:]:
            copy.copy_(value)


class StateFormat(NamedTuple):
    """A library's fields, in the order of its state dict."""

    fields: Mapping[Role, Field]

    def by_name(self) -> dict[str, Field]:
        return {name: field for field in self.fields.values() for name in field.names}

    def channels(self, state: Mapping[str, Tensor]) -> int | None:
        """The number of channels at which every tensor of `state` is one of this format's."""
        fields = self.by_name()
        if not state.keys() <= fields.keys():
            return None
        sizes = {size for tensor in state.values() for size in tensor.shape}
        for channels in sizes | {size // 2 for size in sizes}:
            if all(fields[name].fits(tensor, channels) for name, tensor in state.items()):
                return channels
        return None


def _matrices(name: str) -> Field:
    return Field(name, lambda c: (c, 2, 2))


def _matrices_last(name: str) -> Field:
    return Viewed(name, lambda c: (2, 2, c), lambda stored: stored.permute(2, 0, 1))


def _vectors_last(name: str) -> Field:
    return Viewed(name, lambda c: (2, c), lambda stored: stored.t())


def _halves(name: str) -> Field:
    return Viewed(name, lambda c: (2 * c,), lambda stored: stored.view(2, -1).t())


_COUNTER = Field(COUNTER, lambda c: ())

SEPARATE = StateFormat(
    {
        "weight": Entries("Wrr Wri Wii", (0, 1, 1, 2)),
        "bias": Entries("Br Bi"),
        "mean": Entries("RMr RMi"),
        "cov": Entries("RVrr RVri RVii", (0, 1, 1, 2)),
        "counter": _COUNTER,
    }
)
THREE_COLUMNS = StateFormat(
    {
        "weight": Columns("weight"),
        "bias": Field("bias", lambda c: (c, 2)),
        "mean": ComplexVector("running_mean"),
        "cov": Columns("running_covar"),
        "counter": _COUNTER,
    }
)
CHANNELS_FIRST = StateFormat(
    {
        "weight": _matrices("weight"),
        "bias": ComplexVector("bias"),
        "mean": ComplexVector("running_mean"),
        "cov": _matrices("running_var"),
        "counter": _COUNTER,
    }
)
CHANNELS_LAST = StateFormat(
    {
        "weight": _matrices_last("weight"),
        "bias": _vectors_last("bias"),
        "mean": _vectors_last("running_mean"),
        "cov": _matrices_last("running_var"),
        "counter": _COUNTER,
    }
)
GAMMA_BETA = StateFormat(
    {
        "weight": Entries("gamma_rr gamma_ii gamma_ri", (0, 2, 2, 1)),
        "bias": _halves("beta"),
        "counter": _COUNTER,
        "cov": Entries("moving_Vrr moving_Vii moving_Vri", (0, 2, 2, 1)),
        "mean": _halves("moving_mean"),
    }
)
# Two children hold these names, so every field has twice the tensors.
PER_PART = StateFormat(
    {
        "weight": Entries("weight"),
        "bias": Entries("bias"),
        "mean": Entries("running_mean"),
        "cov": Entries("running_var", (0, 0, 0, 1)),  # nothing reads the off-diagonal
        "counter": Copies(COUNTER, lambda c: ()),
    }
)
