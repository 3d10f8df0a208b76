"""The private names of torch that the layers rely on. A test pins each."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

_F = TypeVar("_F", bound=Callable[..., object])
Watch = Callable[[], bool]

RealBatchNorm = torch.nn.modules.batchnorm._BatchNorm
is_fake = torch._subclasses.fake_tensor.is_fake
_START_OF_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
_FUNCTION_BACKWARD = {
    method.__code__
    for method in vars(torch.autograd.function.BackwardCFunction).values()
    if isinstance(method, FunctionType)
}
_GLOBAL_HOOKS = (
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_forward_pre_hooks,
    nn.modules.module._global_backward_hooks,
    nn.modules.module._global_backward_pre_hooks,
)

# Asked at every call, and so not wrapped.
under_func_transform = torch._C._are_functorch_transforms_active
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
# Whether a tensor comes from torch.autograd.grad(..., is_grads_batched=True).
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_modes = torch._C._is_torch_function_mode_enabled

below_autograd = torch._C._AutoDispatchBelowAutograd
# Below autograd, and views and writes leave no record. That makes small operations cheaper.
without_view_tracking = torch._C._AutoDispatchBelowADInplaceOrView


def under_mode() -> bool:
    """Whether a dispatch or function mode is watching. The default-device mode does not count."""
    if _dispatch_modes():
        return True
    return _has_function_modes() and not all(
        isinstance(mode, DeviceContext)
        for mode in torch.overrides._get_current_function_mode_stack()
    )


def is_watched(tensors: Iterable[Tensor]) -> bool:
    """Tell whether a compiler, a mode or one of the tensors expects to see each operation."""
    return torch.compiler.is_compiling() or under_mode() or not all(map(is_ordinary, tensors))


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and not is_lazy(tensor)


def is_lazy(tensor: Tensor) -> bool:
    """Tell whether it has a conjugation or a negation that is not yet in its memory."""
    return tensor.is_conj() or tensor.is_neg()


def is_traced() -> bool:
    """Tell whether the operations are being compiled, recorded or transformed."""
    return torch.compiler.is_compiling() or is_jit_tracing() or under_func_transform()


def is_exporting() -> bool:
    """As torch.compiler.is_exporting, which torch 2.11 also holds true under torch.compile."""
    flag: bool = getattr(torch.compiler, "_is_exporting_flag", True)  # the newest torch has none
    return flag and torch.compiler.is_exporting()


def is_stored() -> bool:
    """Tell whether the operations are being recorded by torch.export, ONNX or torch.jit.trace."""
    return is_exporting() if torch.compiler.is_compiling() else is_jit_tracing()


def autograd_records() -> bool:
    """Within inference mode it does not, even under `enable_grad`."""
    is_inference = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    return torch.is_grad_enabled() and not is_inference


def under_onnx_export() -> bool:
    return (torch.compiler.is_compiling() or is_jit_tracing()) and torch.onnx.is_in_onnx_export()


@contextmanager
def paused_jit_trace() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def under_make_fx() -> bool:
    key = torch._C._TorchDispatchModeKey.PROXY
    modes = torch._C._get_dispatch_mode(key), torch._ops._get_dispatch_mode_pre_dispatch(key)
    return any(mode is not None for mode in modes)


@contextmanager
def hidden_from_modes() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


@contextmanager
def unrecorded_no_grad() -> Iterator[None]:
    """Turn autograd off, without a tracer writing that into its graph."""
    with torch._C.DisableTorchFunction():
        mode = torch.set_grad_enabled(False)
    try:
        yield
    finally:
        with torch._C.DisableTorchFunction():
            torch.set_grad_enabled(mode.prev)


def is_capturing(x: Tensor) -> bool:
    """Whether a CUDA graph is being captured on the tensor's device."""
    if not x.is_cuda:
        return False
    with torch.cuda.device(x.device):
        return torch.cuda.is_current_stream_capturing()


def under_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def under_forward_ad() -> bool:
    """Tell whether any thread is within `dual_level`."""
    return forward_ad._current_level >= 0


def has_tangent(tensors: Iterable[Tensor]) -> bool:
    return under_forward_ad() and (
        torch.compiler.is_compiling()
        or any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)
    )


def under_torch_compile() -> bool:
    """Tell whether torch.compile is tracing, be it through Python or below autograd."""
    return torch._guards.TracingContext.try_get() is not None


def is_repeat() -> bool:
    """Tell whether activation checkpointing is repeating a forward, within a backward.

    It does so under saved-tensor hooks, or in a Function's backward. A gradient hook has neither.
    """
    if torch._C._current_graph_task_id() == -1:
        return False
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _START_OF_BACKWARD:
        if frame.f_code in _FUNCTION_BACKWARD:
            return True
        frame = frame.f_back
    return under_saved_tensor_hooks()


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_zero_tensor(tensor: Tensor) -> bool:
    """Tell whether it stands for zeros and has no memory, as the derivative of `sgn` does."""
    return tensor._is_zerotensor()


def is_restricted_view(view: Tensor) -> bool:
    """Whether autograd forbids writing to `view`: it came from chunk, say, or from no_grad mode."""
    autograd = torch._C._autograd
    return bool(autograd._get_creation_meta(view) != autograd.CreationMeta.DEFAULT)


def watch_for_writes(tensor: Tensor) -> Watch:
    """A test of whether `tensor` has been written to since. It does not keep the memory alive."""
    alias, version = tensor.detach(), tensor._version  # it shares the version counter
    alias.data = tensor.new_empty(0)
    return lambda: alias._version != version


def call_is_only_forward(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's forward, and no hook or replacement."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or any(_GLOBAL_HOOKS)
    )


def constant_when_compiled(function: _F) -> _F:
    """As torch.compiler.assume_constant_result, which would import torch._dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def process_group_named(name: str) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined,arg-type]


def process_groups() -> list[dist.ProcessGroup]:
    """The groups that this process belongs to."""
    groups = dist.distributed_c10d._world.pg_group_ranks  # with a number for a group of others
    return [group for group in groups if isinstance(group, dist.ProcessGroup)]
