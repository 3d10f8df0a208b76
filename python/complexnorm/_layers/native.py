"""What the native layers have in common: their parameters, and the format of their state."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.types import Device

from .._core.call import SPLIT, WHITEN, Kind, Spec, State, statistic_for
from .._core.checks import check_eps, check_integer, check_layout, check_memory
from .._core.torch_private import is_capturing, is_traced, under_mode
from .activation import Activation, check_activation, check_follows, check_option
from .base import (
    ComplexNorm,
    NativeLayer,
    assign,
    check_dtype,
    complex_values_error,
    identity,
    real_dtype,
)


class NativeNorm(NativeLayer, ComplexNorm):
    _version = 2  # of the stored format; every other library's layer has torch's default of 1
    _replaces: tuple[Kind, ...]  # the layers whose checkpoints people may try to load into it

    # Holds "weight" from construction until the first eager call. Replicas share the set.
    _unchecked: set[str] = set()  # noqa: RUF012

    weight: nn.Parameter | None
    bias: nn.Parameter | None
    whiten: bool
    circular: bool
    layout: str | None
    activation: Activation | None

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass with a forward of its own may have a use for any attribute.
        if type(self).forward is getattr(type(self), "_forward", None):
            check_option(self._kind(), name, value)
            if name == "activation" and value is not None:
                check_activation(value, self._channels(), in_place=False)
                check_follows(value, self.layout, self.channel_dim)
        super().__setattr__(name, value)

    def _kind(self) -> Kind:
        return self._replaces[0]

    def _channels(self) -> int:
        """Count the complex channels. In a layer or RMS norm, they are the values of a row."""
        raise NotImplementedError

    def _describe(self) -> tuple[Spec, State]:
        """Say what the layer computes in its present mode, apart from an activation."""
        raise NotImplementedError

    def _statistic(self) -> int:
        return statistic_for(self.whiten, self.circular)

    def _create_parameters(
        self,
        shape: tuple[int, ...],
        wanted: dict[str, bool],
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        """Register the weight and the bias: as None, unless they are `wanted`."""
        real = real_dtype(check_dtype(dtype))
        entries = {"weight": {WHITEN: (2, 2), SPLIT: (2,)}.get(self._statistic(), ()), "bias": (2,)}
        for name, is_learned in wanted.items():
            tensor = torch.empty(shape + entries[name], device=device, dtype=real)
            self.register_parameter(name, nn.Parameter(tensor) if is_learned else None)
        self._unchecked = {"weight"} if wanted["weight"] and self._statistic() == WHITEN else set()

    def _set_up_channels(
        self,
        *,
        eps: float,
        affine: bool,
        bias: bool,
        whiten: bool,
        circular: bool,
        layout: str | None,
        channel_dim: int,
        activation: Activation | None,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        """Take the arguments that batch, group and instance norm share."""
        check_layout(layout)
        self.eps, self.affine, self.layout = check_eps(eps), affine, layout
        self.whiten, self.circular = bool(whiten), bool(circular)
        self.channel_dim = check_integer("channel_dim", channel_dim)
        learned = {"weight": affine, "bias": affine and bias}
        self._create_parameters((self._channels(),), learned, device, dtype)
        if activation is not None:
            check_activation(activation, self._channels(), getattr(self, "inplace", False))
            if device is not None or dtype is not None:
                activation.to(device=device, dtype=dtype and real_dtype(dtype))
        self.activation = activation

    def _check_new_weight(self) -> None:
        """Refuse 2x2 weights that were filled like a real norm's gains, before their first use."""
        if not is_dynamo_compiling() and self._unchecked and _can_be_read(self.weight):
            _refuse_filled(self)
            self._unchecked.clear()

    def reset_parameters(self) -> None:
        """Return to a new layer's weight and bias, which give outputs of unit power."""
        half = math.sqrt(0.5)
        gains: dict[int, Tensor | float] = {WHITEN: half * identity(), SPLIT: half}
        assign(self.weight, gains.get(self._statistic(), 1.0))
        assign(getattr(self, "bias", None), 0)

    def _affine_state(self) -> State:
        parameters = self._parameters  # getattr is ten times slower
        if "weight" in parameters and ("bias" in parameters or self._kind() == "rms"):
            weight, bias = parameters["weight"], parameters.get("bias")
        else:
            weight, bias = self.weight, getattr(self, "bias", None)
        return State(() if weight is None else (weight,), () if bias is None else (bias,))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        from ..compat._drop_ins.building import foreign_checkpoint_error  # compat imports us

        state = {
            key.removeprefix(prefix): value
            for key, value in state_dict.items()
            if key.startswith(prefix) and isinstance(value, Tensor)
        }
        own = {**self._parameters, **self._buffers}
        error = foreign_checkpoint_error(
            state, own, self._replaces, prefix, metadata.get("version")
        ) or complex_values_error(self, state_dict, prefix)
        if error is None:
            self._unchecked.difference_update(state)
            super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        else:
            rest[-1].append(error)  # load_state_dict raises these, strict or not

    def _repr_of(self, sizes: str, always: tuple[str, ...], **defaults: object) -> str:
        """List the settings in `always`, and those that differ from their `defaults`."""
        settings = [f"{name}={getattr(self, name)!r}" for name in always]
        settings += self._changed_settings(**defaults)
        if self.weight is not None and getattr(self, "bias", True) is None:
            settings.append("bias=False")
        return ", ".join([sizes, *settings])


def _can_be_read(weight: Any) -> bool:
    is_plain = type(weight) in (Tensor, nn.Parameter) and not weight.is_meta
    return is_plain and not (is_traced() or under_mode() or is_capturing(weight))


def _refuse_filled(layer: Any) -> None:
    check_memory("weight", [layer.weight])
    entries = layer.weight.detach().float()
    if entries.numel() and entries.std() < 0.25 * entries.mean().abs():
        raise ValueError(
            f"complexnorm: the weight of this {type(layer).__name__} holds 2x2 matrices, but was "
            "filled with nearly one value, as by an initialisation for real norms. That makes both "
            "parts of the output equal. For a complexnorm.ComplexNorm, call reset_parameters()."
        )
