"""The base class of every layer, and the rules for the dtypes of its state."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

_Self = TypeVar("_Self", bound="ComplexNorm")


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    """A 16-bit running mean stops moving long before it arrives, so statistics are never that."""
    return torch.promote_types(real_dtype(dtype), torch.float32)


class ComplexNorm(nn.Module):
    """The base class of every layer and drop-in, for ``isinstance``. Do not subclass it."""

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        """Keep real state real, the counter whole, and statistics in at least float32."""
        statistics = {id(buffer) for buffer in self.buffers()}

        def cast_real(old: Tensor, dtype_rule: Callable[[torch.dtype], torch.dtype]) -> Tensor:
            new = fn(old)
            dtype = dtype_rule(new.dtype)
            return new if dtype == new.dtype else old.to(new.device, dtype)

        def cast(old: Tensor) -> Tensor:
            if old.is_complex():
                return torch.view_as_complex(cast_real(torch.view_as_real(old), statistics_dtype))
            if not old.is_floating_point():
                return cast_real(old, lambda _: old.dtype)
            return cast_real(old, statistics_dtype if id(old) in statistics else real_dtype)

        return super()._apply(cast, recurse)  # type: ignore[no-any-return]
