"""Every private name of torch that the package relies on. A test pins each."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad

_F = TypeVar("_F", bound=Callable[..., object])

RealBatchNorm = torch.nn.modules.batchnorm._BatchNorm


def under_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def under_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_recomputing() -> bool:
    """Whether this forward runs inside a backward, as activation checkpointing makes it do."""
    return torch._C._current_graph_task_id() != -1


def is_batched_gradient(tensor: Tensor) -> bool:
    """Whether `tensor` comes from torch.autograd.grad(..., is_grads_batched=True)."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_jit_tracing() -> bool:
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined]


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def is_restricted_view(view: Tensor) -> bool:
    """Whether autograd forbids writing to `view`: it came from chunk, say, or from no_grad mode."""
    autograd = torch._C._autograd
    return bool(autograd._get_creation_meta(view) != autograd.CreationMeta.DEFAULT)


def below_autograd() -> AbstractContextManager[None]:
    return torch._C._AutoDispatchBelowAutograd()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its provisions for torch.func, which take a third of its time."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def constant_when_compiled(function: _F) -> _F:
    """As torch.compiler.assume_constant_result, which would import torch._dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def process_groups() -> list[dist.ProcessGroup]:
    """The groups that this process belongs to."""
    return list(dist.distributed_c10d._world.pg_group_ranks)
