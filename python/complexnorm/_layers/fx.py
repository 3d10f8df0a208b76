"""Lets torch.fx trace a model that holds our layers, by recording each as one node."""

from typing import Any

from torch.fx import Proxy
from torch.fx.proxy import TraceError

from .._core.torch_private import call_is_only_forward


def find_proxy(argument: object) -> Proxy | None:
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
