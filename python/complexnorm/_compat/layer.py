"""The one layer that stands in for all others, by reading their row of the table."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base import Norm
from .._call import Parameters, Running
from .._checks import Input, check_input
from .._routing import normalize
from .libraries import LIBRARIES, Form
from .storage import PARAMETERS, Role

_REAL_FORMS = ("last", "halves")


class Plan(NamedTuple):
    """What one call does."""

    updates: bool  # the running statistics
    reads: bool  # them, to normalise by
    eps: float
    momentum: float | None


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

    def _stored(self) -> dict[Role, list[Tensor]]:
        """The tensors of each role that the layer has."""
        stored: dict[Role, list[Tensor]] = {}
        fields = LIBRARIES[self._library].state.fields
        for holder in self._holders():
            # getattr is ten times slower, and only needed once a tensor is parametrised, say.
            registered = {**holder._parameters, **holder._buffers}
            for role, field in fields.items():
                for name in field.names:
                    tensor = registered[name] if name in registered else getattr(holder, name)
                    if tensor is not None:
                        stored.setdefault(role, []).append(tensor)
        return stored

    @torch.no_grad()
    def _assign(self, role: Role, value: Tensor | float) -> None:
        """Set a role, if present, from a value in our shape."""
        field, stored = LIBRARIES[self._library].state.fields[role], self._stored().get(role)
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
        if library.weight_spread and (weight := self._stored().get("weight")):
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
        elif self._form not in _REAL_FORMS:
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

    def _plan(self, has_statistics: bool) -> Plan:
        tracks = has_statistics and self.track_running_stats
        training = not self._is_frozen(tracks) and self.training
        return Plan(training and tracks, tracks and not training, self.eps, self.momentum)

    def _normalize(self, input: Input) -> Any:
        batch = check_input(input, self._form if self._form in _REAL_FORMS else None, self.dim)
        if batch.channels != self.num_features:
            raise ValueError(
                f"input must have {self.num_features} complex channels on axis {self.dim}, got "
                f"{batch.channels} in shape {tuple(batch.parts[0].shape)}"
            )
        library, stored = LIBRARIES[self._library], self._stored()
        fields, conventions = library.state.fields, library.conventions
        if not (self.center and self.scale):
            conventions = conventions._replace(centre=self.center, scale=self.scale)
        updates, reads, eps, momentum = self._plan("counter" in stored)

        values = {
            role: fields[role].read(tensors)
            for role, tensors in stored.items()
            if updates or reads or role in PARAMETERS
        }
        output = normalize(
            batch,
            Parameters(values.get("weight"), values.get("bias")),
            self._running(values, momentum, library.counts) if updates or reads else None,
            not reads,
            eps,
            whiten=not library.parts,
            group=None if reads else self._peers(),
            conventions=conventions,
        )
        if updates:
            for role, value in values.items():
                if role not in PARAMETERS:
                    fields[role].write_back(stored[role], value)
        return output

    def _running(self, values: dict[Role, Tensor], momentum: float | None, counts: bool) -> Running:
        """A statistic that the layer neither stores nor applies is stood in for by zeros."""
        counter, c = values["counter"], self.num_features
        mean = values["mean"] if "mean" in values else torch.zeros(c, 2, device=counter.device)
        cov = values["cov"] if "cov" in values else torch.zeros(c, 2, 2, device=counter.device)
        return Running(mean, cov, momentum, counter if counts or momentum is None else None)

    def extra_repr(self) -> str:
        options = [name for name in LIBRARIES[self._library].options if name in vars(self)]
        names = ["eps", "momentum", "affine", "track_running_stats", *options]
        settings = [f"{name}={getattr(self, name)!r}" for name in names]
        return ", ".join([repr(self._library), f"channels={self.num_features}", *settings])
