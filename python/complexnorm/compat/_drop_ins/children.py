"""The two real batch norms inside a split drop-in."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._core.call import COMPLEX_OR_PAIR, SPLIT, Form, State, present
from ..._core.collectives import GroupHandle
from ..._core.torch_private import RealBatchNorm, constant_when_compiled
from ..._layers.base import widen_statistics
from ..._layers.running import batch_norm_spec, refuse_opacus
from ..._routes.normalize import normalize
from .formats import PER_PART


class AnyRankBatchNorm(RealBatchNorm):
    """What a real SyncBatchNorm of unknown origin reverts to."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"expected at least 2D input (got {input.ndim}D input)")


class ChildBatchNorm(AnyRankBatchNorm):
    """torch's batch norm, for recipes that select layers by class. Usually its parent computes.

    When it is called, it keeps what its parent promises and torch's layer lacks: any number of axes
    from 2, state and input of different dtypes, and statistics over a process group on any device.
    """

    _sync: GroupHandle | None = None

    def register_forward_hook(self, hook: Callable[..., Any], **options: Any) -> Any:
        refuse_opacus(hook)
        return super().register_forward_hook(hook, **options)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        updates = self.training and self.track_running_stats
        if updates:
            widen_statistics(self)
        if self.training and self._sync and self._sync.group_to_sync_with():
            return self._synchronised(input)
        if type(self).forward is _CHILD_FORWARD and not is_as_in_torch(type(self)):
            return super().forward(input)

        share = self.momentum or 0.0
        if updates and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            share = 1 / float(self.num_batches_tracked) if self.momentum is None else share
        stored = (
            (self.running_mean, self.running_var) if updates or not self.training else (None, None)
        )
        state = (*stored, self.weight, self.bias)
        dtype = torch.promote_types(input.dtype, torch.float32)
        for tensor in state:
            dtype = dtype if tensor is None else torch.promote_types(dtype, tensor.dtype)
        mean, var, weight, bias = (t if t is None else t.to(dtype) for t in state)
        from_batch = self.training or (mean is None and var is None)
        # torch takes 16-bit input with float32 state, but no other mixture.
        x = input if dtype == torch.float32 else input.to(dtype)
        output = F.batch_norm(x, mean, var, weight, bias, from_batch, share, self.eps)
        for buffer, moved in zip(stored, (mean, var), strict=True):
            if updates and buffer is not None and moved is not None and moved is not buffer:
                buffer.copy_(moved)
        return output.to(input.dtype)

    def _synchronised(self, input: Tensor) -> Tensor:
        """Compute the real part of a split layer whose imaginary part is thrown away."""
        stored = self.weight, self.bias, self.running_mean, self.running_var
        weight, bias, mean, var = [() if t is None else (t, t.detach().clone()) for t in stored]
        state = State(weight, bias, mean, var, present(self.num_batches_tracked))
        spec = batch_norm_spec(
            self,
            state,
            SPLIT,
            frozen=False,
            inplace=False,
            sync=self._sync,
            packings=PER_PART.packings,
        )
        return normalize((input, input.detach()), Form(COMPLEX_OR_PAIR, 1), spec, state)[0]


class ChildBatchNorm1d(ChildBatchNorm, nn.BatchNorm1d):
    pass


class ChildBatchNorm2d(ChildBatchNorm, nn.BatchNorm2d):
    pass


class ChildBatchNorm3d(ChildBatchNorm, nn.BatchNorm3d):
    pass


CHILD_CLASSES = (ChildBatchNorm, ChildBatchNorm1d, ChildBatchNorm2d, ChildBatchNorm3d)
_CHILD_FORWARD = ChildBatchNorm.forward
# For each kind of child: the class of torch whose forward it has, and the function that it calls.
_SOURCES: dict[type, tuple[Any, str]] = {
    **{kind: (kind.__bases__[-1], "batch_norm") for kind in CHILD_CLASSES},
    **{
        kind: (kind, "instance_norm")
        for kind in (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
    },
    nn.GroupNorm: (nn.GroupNorm, "group_norm"),
    nn.LayerNorm: (nn.LayerNorm, "layer_norm"),
}


def is_as_in_torch(kind: type) -> bool:
    """Tell whether nobody has patched what such a child runs. A patch may copy `__module__`."""
    if issubclass(kind, ChildBatchNorm) and kind.forward is not _CHILD_FORWARD:
        return False
    source, name = _SOURCES.get(kind, (RealBatchNorm, "batch_norm"))
    return _are_from_torch(source.forward, getattr(F, name))


@constant_when_compiled
def _are_from_torch(forward: Any, function: Any) -> bool:
    home = getattr(forward, "__globals__", {}).get("__name__", "")
    return home.startswith("torch.nn.") and getattr(function, "__globals__", None) is F.__dict__
