"""What the native layers have in common: their parameters, and the format of their state."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._core.call import SPLIT, WHITEN, statistic_for
from .._core.packing import Tensors
from .._libraries.checkpoints import foreign_checkpoint_error
from .._libraries.constructors import Device
from .._libraries.table import Kind
from .base import ComplexNorm, assign, check_dtype, identity, real_dtype


class NativeNorm(ComplexNorm):
    _version = 2  # of the stored format; every other library's layer has torch's default of 1
    _replaces: tuple[Kind, ...]  # the layers whose checkpoints people may try to load into it

    weight: nn.Parameter | None
    bias: nn.Parameter | None
    whiten: bool
    circular: bool

    def _statistic(self) -> int:
        return statistic_for(self.whiten, self.circular)

    def _create_parameters(
        self,
        shape: tuple[int, ...],
        wanted: dict[str, bool],
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        """`wanted` says of the weight and the bias whether they are learned, or else None."""
        real = real_dtype(check_dtype(dtype))
        entries = {"weight": {WHITEN: (2, 2), SPLIT: (2,)}.get(self._statistic(), ()), "bias": (2,)}
        for name, is_learned in wanted.items():
            tensor = torch.empty(shape + entries[name], device=device, dtype=real)
            self.register_parameter(name, nn.Parameter(tensor) if is_learned else None)

    def reset_parameters(self) -> None:
        """Return to a new layer's weight and bias, which give outputs of unit power."""
        half = math.sqrt(0.5)
        gains: dict[int, Tensor | float] = {WHITEN: half * identity(), SPLIT: half}
        assign(self.weight, gains.get(self._statistic(), 1.0))
        assign(getattr(self, "bias", None), 0)

    def _parameter(self, name: str) -> Tensors:
        try:
            parameter = self._parameters[name]
        except KeyError:  # it is parametrised, say, which leaves the ten times slower getattr
            parameter = getattr(self, name, None)
        return () if parameter is None else (parameter,)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        state = {
            key.removeprefix(prefix): value
            for key, value in state_dict.items()
            if key.startswith(prefix) and isinstance(value, Tensor)
        }
        own = {**self._parameters, **self._buffers}
        error = foreign_checkpoint_error(
            state, own, self._replaces, prefix, metadata.get("version")
        )
        if error is None:
            super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        else:
            rest[-1].append(error)  # load_state_dict raises these, strict or not

    def _repr_of(self, sizes: str, always: tuple[str, ...], **defaults: object) -> str:
        """The settings in `always`, and those that differ from their `defaults`."""
        changed = [name for name, default in defaults.items() if getattr(self, name) != default]
        settings = [f"{name}={getattr(self, name)!r}" for name in (*always, *changed)]
        if self.weight is not None and getattr(self, "bias", True) is None:
            settings.append("bias=False")
        return ", ".join([sizes, *settings])
