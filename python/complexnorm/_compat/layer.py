"""The one layer that stands in for all others, by reading their row of the table."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base import Norm
from .._call import Parameters, Running
from .._checks import Input, check_input
from .._routing import normalize
from .libraries import LIBRARIES, Form
from .storage import Role

_REAL_LAYOUTS = {"last": "last", "halves": "halves"}


class DropIn(Norm):
    """Has another library's state and call signature, and computes what its layer computes.

    It starts without state. Pickles hold its attributes, which are therefore plain values.
    """

    eps: float
    affine: bool

    # Options that only some libraries have.
    dim = 1  # the channel axis
    complex_axis: int | None = None  # the axis of the halves, if that may be another
    center = True
    scale = True

    def __init__(self, library: str, form: Form, arguments: Sequence[str], channels: int) -> None:
        super().__init__()
        self._library = library
        self._form = form
        self._arguments = tuple(arguments)
        self.num_features = channels

    def _holders(self) -> Sequence[nn.Module]:
        """The modules that have the state and the settings."""
        return (self,)

    def _stored(self, role: Role) -> list[Tensor]:
        """The tensors of a role, or none if the layer goes without."""
        names = LIBRARIES[self._library].layout.fields[role].names
        tensors = [getattr(holder, name) for holder in self._holders() for name in names]
        return [] if tensors[0] is None else tensors

    @torch.no_grad()
    def _assign(self, role: Role, value: Tensor | float) -> None:
        """Set a role, if present, from a value in our shape."""
        field, stored = LIBRARIES[self._library].layout.fields[role], self._stored(role)
        if stored:
            ours = field.read(stored)
            value = torch.as_tensor(value)
            if role == "weight" and ours.ndim == 2:
                value = value.diagonal(dim1=-2, dim2=-1)
            field.write_back(stored, ours.copy_(value))

    def reset_running_stats(self) -> None:
        """Return to the original's initial statistics."""
        variance = LIBRARIES[self._library].variance
        self._assign("mean", 0)
        self._assign("cov", variance * torch.eye(2, dtype=torch.float64, device="cpu"))
        self._assign("counter", 0)

    def reset_parameters(self) -> None:
        """Return to the original's initial statistics, weight and bias."""
        library = LIBRARIES[self._library]
        self.reset_running_stats()
        self._assign("weight", library.weight * torch.eye(2, dtype=torch.float64, device="cpu"))
        self._assign("bias", 0)
        if library.weight_spread and (weight := self._stored("weight")):
            nn.init.uniform_(weight[1], -library.weight_spread, library.weight_spread)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self._arguments):
            args = self._bind(args, kwargs)
        if self._form == "pair":
            return self._normalize(args)
        (input,) = args
        if not isinstance(input, Tensor):
            if self._form == "object" and hasattr(input, "imag"):
                return type(input)(*self._normalize((input.real, input.imag)))
        elif input.is_complex():
            pass
        elif self._form not in _REAL_LAYOUTS:
            raise TypeError(f"{self._arguments[0]} must be complex, got a {input.dtype} tensor")
        elif self.complex_axis not in (None, 1, 1 - input.ndim):
            re, im = input.tensor_split(2, self.complex_axis)
            return torch.cat(self._normalize((re, im)), self.complex_axis)
        return self._normalize(input)

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        rest = self._arguments[len(args) :]
        if len(args) > len(self._arguments) or set(kwargs) != set(rest):
            raise TypeError(
                f"this {self._library} drop-in is called as layer({', '.join(self._arguments)}), "
                f"got {len(args)} positional arguments and the keywords {list(kwargs)}"
            )
        return (*args, *[kwargs[name] for name in rest])

    def _modes(self, has_statistics: bool) -> tuple[bool, bool]:
        """Whether this call trains, and whether it may otherwise use running statistics."""
        return self.training, has_statistics and self.track_running_stats

    def _normalize(self, input: Input) -> Any:
        batch = check_input(input, _REAL_LAYOUTS.get(self._form), self.dim)
        if batch.channels != self.num_features:
            raise ValueError(
                f"input must have {self.num_features} complex channels on axis {self.dim}, got "
                f"{batch.channels} in shape {tuple(batch.parts[0].shape)}"
            )
        library = LIBRARIES[self._library]
        fields, conventions = library.layout.fields, library.conventions
        if not (self.center and self.scale):
            conventions = conventions._replace(centre=self.center, scale=self.scale)
        weight, bias = self._stored("weight"), self._stored("bias")
        parameters = Parameters(
            fields["weight"].read(weight) if weight else None,
            fields["bias"].read(bias) if bias else None,
        )

        mean, cov, counter = self._stored("mean"), self._stored("cov"), self._stored("counter")
        training, may_freeze = self._modes(bool(counter))
        updates = training and bool(counter) and self.track_running_stats
        frozen = may_freeze and not training
        running = None
        if updates or frozen:
            momentum, c = self.momentum, self.num_features
            running = Running(
                fields["mean"].read(mean) if mean else counter[0].new_zeros(c, 2).float(),
                fields["cov"].read(cov) if cov else counter[0].new_zeros(c, 2, 2).float(),
                momentum,
                counter[0] if library.counts or momentum is None else None,
            )

        output = normalize(
            batch,
            parameters,
            running,
            not frozen,
            self.eps,
            whiten=not library.parts,
            group=self._peers(),
            conventions=conventions,
        )
        if updates and running is not None:
            if mean:
                fields["mean"].write_back(mean, running.mean)
            if cov:
                fields["cov"].write_back(cov, running.cov)
            fields["counter"].write_back(counter, counter[0])
        return output

    def extra_repr(self) -> str:
        options = [name for name in LIBRARIES[self._library].options if name in vars(self)]
        names = ["eps", "momentum", "affine", "track_running_stats", *options]
        settings = [f"{name}={getattr(self, name)!r}" for name in names]
        return ", ".join([repr(self._library), f"channels={self.num_features}", *settings])
