"""The base classes of the layers, and the rules for the dtypes of their state."""

from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.fx.proxy import TraceError

from .._core.checks import is_distributed
from .._core.forms import Input
from .._core.torch_private import call_is_only_forward

Cast = Callable[[Tensor], Tensor]

_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}


class ComplexNorm(nn.Module):
    """The base class of every norm: native, drop-in or converted. Do not subclass it.

    Example:
        >>> isinstance(cn.compat.drop_in("dccrn", 8), cn.ComplexNorm)
        True
    """

    # Other people's classes come to inherit from this one, so it adds no name to nn.Module.
    def _apply(self, fn: Cast, recurse: bool = True) -> Any:
        return super()._apply(keeping_state_real(self, fn), recurse)


class NativeLayer(nn.Module):
    """A layer of our own. It takes every input form, and torch.fx records it as one node."""

    @overload
    def forward(self, input: Tensor, imag: None = None) -> Tensor: ...
    @overload
    def forward(self, input: Tensor, imag: Tensor) -> tuple[Tensor, Tensor]: ...
    @overload
    def forward(self, input: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]: ...
    def forward(self, input: Input, imag: Tensor | None = None) -> Input:
        """Take a complex tensor, a real one in the layer's layout, or the parts `re` and `im`.

        The result has the input's form and dtype.
        """
        x: Any = input if imag is None else (input, imag)
        if type(x) is not Tensor and (proxy := find_proxy(x)) is not None:
            return record_call(self, proxy, x)  # type: ignore[return-value]
        return self._compute(x)

    _forward = forward

    def _compute(self, input: Input) -> Input:
        raise NotImplementedError

    def _changed_settings(self, **defaults: object) -> list[str]:
        changed = [name for name, default in defaults.items() if getattr(self, name) != default]
        return [f"{name}={getattr(self, name)!r}" for name in changed]


def keeping_state_real(module: nn.Module, cast: Cast) -> Cast:
    """Adapt the cast of `module.to(...)` and its kin.

    Real state stays real, the counter stays whole, and statistics stay at least float32.
    """
    statistics = list(module.buffers())

    def cast_real(old: Tensor, dtype_rule: Callable[[torch.dtype], torch.dtype]) -> Tensor:
        # A memory format is for tensors of 4 or 5 axes. Ours have as many only by their parts.
        given = old[..., None, None] if old.ndim in (4, 5) else old
        new = cast(given)
        if given is not old:
            new = old if new is given else new[..., 0, 0].detach()
        dtype = dtype_rule(new.dtype)
        return new if dtype == new.dtype else old.to(new.device, dtype)

    def adapted(old: Tensor) -> Tensor:
        if old.is_complex():
            real = torch.view_as_real(old.resolve_conj())
            new = cast_real(real, statistics_dtype)
            # Not a view of `old`, which would keep torch from swapping the two.
            return old if new is real else torch.view_as_complex(new)
        if not old.is_floating_point():
            return cast_real(old, lambda _: old.dtype)
        is_statistic = any(old is buffer for buffer in statistics)
        return cast_real(old, statistics_dtype if is_statistic else real_dtype)

    return adapted


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    """A 16-bit running mean stops moving long before it arrives, so statistics are never that."""
    return torch.promote_types(real_dtype(dtype), torch.float32)


def widen_statistics(module: nn.Module) -> bool:
    """Make the module's own 16-bit buffers float32, and tell whether there were any.

    `_apply` keeps them from becoming 16-bit, but assignment, checkpoints and FSDP get round that.
    """
    buffers, has_widened = module._buffers, False
    for name, buffer in buffers.items():
        if buffer is not None and buffer.dtype in _WIDER:
            with torch.inference_mode(False):  # or it could never be loaded into again
                buffers[name] = buffer.to(_WIDER[buffer.dtype])
            has_widened = True
    return has_widened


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
    if target is None or target.numel() == 0:  # as DeepSpeed's ZeRO-3 leaves a placeholder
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


def tensor_of(module: nn.Module, name: str) -> Any:
    """Return `getattr(module, name, None)`, ten times as fast for a parameter or a buffer."""
    if name in module._parameters:
        return module._parameters[name]
    if name in module._buffers:
        return module._buffers[name]
    return getattr(module, name, None)


def find_proxy(argument: object) -> Proxy | None:
    """Return torch.fx's stand-in for a tensor, if the argument is or holds one."""
    for value in argument if isinstance(argument, (tuple, list)) else (argument,):
        if isinstance(value, Proxy):
            return value
    return None


def record_call(layer: Any, proxy: Proxy, *arguments: object, alias: str = "_forward") -> Proxy:
    """Record a call of our forward, which the layer also has under the name `alias`."""
    tracer: Any = proxy.tracer
    if layer is tracer.root:
        raise TraceError(
            "torch.fx can trace a model that holds this layer, but not the layer alone"
        )
    path = tracer.path_of_module(layer)
    if type(layer).forward is getattr(type(layer), alias) and call_is_only_forward(layer):
        return tracer.create_proxy("call_module", path, arguments, {})  # type: ignore[no-any-return]
    # Hooks and a subclass's forward are being traced around this, and must not run a second time.
    module = tracer.create_proxy("get_attr", path, (), {})
    return tracer.create_proxy("call_method", alias, (module, *arguments), {})  # type: ignore[no-any-return]
