"""The base class of every layer, and the rules for the dtypes of its state."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._core.call import Form, Spec, State
from .._core.containers import is_distributed
from .._core.input import Input
from .._libraries.table import Kind
from .._recompute import release
from .._routes.normalize import normalize

_Self = TypeVar("_Self", bound="RealState")

_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    """A 16-bit running mean stops moving long before it arrives, so statistics are never that."""
    return torch.promote_types(real_dtype(dtype), torch.float32)


def widen_statistics(module: nn.Module) -> None:
    """Make the module's own 16-bit buffers float32.

    `_apply` keeps them from becoming 16-bit, but assignment, checkpoints and FSDP get round that.
    """
    buffers = module._buffers
    for name, buffer in buffers.items():
        if buffer is not None and buffer.dtype in _WIDER:
            with torch.inference_mode(False):  # or it could never be loaded into again
                buffers[name] = buffer.to(_WIDER[buffer.dtype])


def check_dtype(dtype: torch.dtype | None) -> torch.dtype:
    """Check the constructor's dtype. None means torch's default."""
    if dtype is None:
        return torch.get_default_dtype()
    if not (isinstance(dtype, torch.dtype) and real_dtype(dtype).is_floating_point):
        raise TypeError(f"dtype must be a floating or complex torch.dtype, got {dtype!r}")
    return dtype


def identity() -> Tensor:
    return torch.eye(2, dtype=torch.float64, device="cpu")


@torch.no_grad()
def assign(target: Tensor | None, value: Tensor | float) -> None:
    """`target.copy_(value)`, also where FSDP has sharded `target`."""
    if target is None:
        return
    value = value if isinstance(value, Tensor) else identity().new_tensor(value)
    if is_distributed(target):
        from torch.distributed.tensor import DTensor, distribute_tensor

        assert isinstance(target, DTensor)
        whole = value.expand(target.shape).contiguous()
        value = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(value)


def complex_values_error(module: nn.Module, state_dict: dict[str, Any], prefix: str) -> str | None:
    """Word the refusal of complex values for real state, of which torch would drop a part."""
    for name in (*module._parameters, *module._buffers):
        if isinstance(value := state_dict.get(prefix + name), Tensor) and value.is_complex():
            return (
                f"{prefix}{name} is complex in the checkpoint, but the state of a "
                f"{type(module).__name__} is real. The norms in complexnorm.ops take complex "
                "weights and biases."
            )
    return None


class RealState(nn.Module):
    """A layer whose state stays real when its model is cast to a complex dtype."""

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        """Keep real state real, the counter whole, and statistics in at least float32."""
        statistics = list(self.buffers())

        def cast_real(old: Tensor, dtype_rule: Callable[[torch.dtype], torch.dtype]) -> Tensor:
            new = fn(old)
            dtype = dtype_rule(new.dtype)
            return new if dtype == new.dtype else old.to(new.device, dtype)

        def cast(old: Tensor) -> Tensor:
            if old.is_complex():
                real = torch.view_as_real(old.resolve_conj())
                new = cast_real(real, statistics_dtype)
                # Not a view of `old`, which would keep torch from swapping the two.
                return old if new is real else torch.view_as_complex(new)
            if not old.is_floating_point():
                return cast_real(old, lambda _: old.dtype)
            is_statistic = any(old is buffer for buffer in statistics)
            return cast_real(old, statistics_dtype if is_statistic else real_dtype)

        return super()._apply(cast, recurse)  # type: ignore[no-any-return]


class ComplexNorm(RealState):
    """The base class of every layer and drop-in, for ``isinstance``. Do not subclass it."""

    _recomputes = False  # `convert` sets it

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse the options that only other kinds of norm have, which this one would ignore."""
        is_option = name in ("activation", "inplace") and value is not None and value is not False
        # A subclass with a forward of its own may have a use for them.
        if is_option and type(self).forward is getattr(type(self), "_forward", None):
            if self._kind() in ("layer", "rms") and name == "activation":
                raise ValueError("a layer or RMS norm takes no activation. Put it after the norm.")
            if self._kind() != "batch" and name == "inplace":
                raise ValueError("inplace must be False: only a batch norm can work in place")
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if vars(self).pop("_fusion", None) is not None:  # how an earlier release saved memory
            self._recomputes = True

    def _compute(self, input: Input, form: Form, spec: Spec, state: State) -> Input:
        """Run a call. While `convert` runs its example, an audit takes this method's place."""
        if not is_dynamo_compiling() and (self._recomputes or release.pending):
            return release.normalize(input, form, spec, state, self._recomputes)
        return normalize(input, form, spec, state)

    def _kind(self) -> Kind:
        raise NotImplementedError

    def _channels(self) -> int:
        """Count the complex channels. In a layer or RMS norm, they are the values of a row."""
        raise NotImplementedError

    def _describe(self) -> tuple[Spec, State]:
        """Say what the layer computes in its present mode, apart from an activation."""
        raise NotImplementedError
