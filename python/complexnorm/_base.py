"""What the native layers and the drop-ins have in common."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._collectives import GroupHandle

_Self = TypeVar("_Self", bound="Norm")


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    """A 16-bit running mean stops moving long before it arrives, so statistics are never that."""
    return torch.promote_types(real_dtype(dtype), torch.float32)


class Norm(nn.Module):
    """A complex batch norm that update_bn and the sync converters can work on.

    It is no subclass of _BatchNorm, which torch's converter would replace with a real layer.
    """

    momentum: float | None
    track_running_stats: bool
    use_global_stats = False
    _sync: GroupHandle | None = None  # present in a synchronised layer

    def reset_running_stats(self) -> None:
        raise NotImplementedError

    def _is_frozen(self, has_statistics: bool) -> bool:
        """Whether use_global_stats is set. Raises if it is, without statistics to use."""
        if self.use_global_stats and not has_statistics:
            raise ValueError(
                "use_global_stats=True needs running statistics, got track_running_stats=False"
            )
        return self.use_global_stats

    def _peers(self) -> dist.ProcessGroup | None:
        """The group to pool batch statistics with in this call, if any."""
        return self._sync.peers() if self._sync is not None and self.training else None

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
