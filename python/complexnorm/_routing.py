"""The one function behind every layer: it settles the call, and picks the route that runs it."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from . import _eager, _inplace, _reference, _traced
from ._call import Batch, Call, Conventions, Mode, Parameters, Route, Running
from ._checks import Input, check_eps, check_momentum
from ._native import has_kernels
from ._torch_private import is_jit_tracing, is_recomputing, under_forward_ad, under_func_transform

_OURS = Conventions()


def normalize(
    batch: Batch,
    parameters: Parameters,
    running: Running | None,
    batch_statistics: bool,
    eps: float,
    *,
    whiten: bool = True,
    inplace: bool = False,
    group: dist.ProcessGroup | None = None,
    conventions: Conventions = _OURS,
) -> Input:
    """Normalise by the batch's statistics and update `running`, if given; or else by `running`."""
    check_eps(eps)
    if running is not None and (running.mean.requires_grad or running.cov.requires_grad):
        raise ValueError("running_mean and running_cov get no gradient, but one requires it")
    if not batch_statistics:
        group = None
        eps = eps if conventions.eps_in_eval else 0.0
    elif batch.samples == 1 and group is None:
        raise ValueError(
            "Expected more than 1 value per channel when training, got input of shape "
            f"{tuple(batch.parts[0].shape)}"
        )
    elif running is not None:
        running = _pending_update(running, batch, group, eps, conventions)

    mode = Mode(
        batch_statistics, whiten, int(conventions.batch_unbiased), batch.layout, batch.channel_dim
    )
    call = Call(batch, parameters, mode, running, eps, inplace, group)
    route = _choose_route(call)
    if not (conventions.centre and conventions.scale):
        route = partial(_reference.run, centre=conventions.centre, scale=conventions.scale)
    outputs = _inplace.run(route, call) if inplace else route(call)
    return outputs[0] if len(outputs) == 1 else (outputs[0], outputs[1])


def _pending_update(
    running: Running,
    batch: Batch,
    group: dist.ProcessGroup | None,
    eps: float,
    conventions: Conventions,
) -> Running | None:
    """The running statistics with their rule of update spelled out, or None to leave them be."""
    if under_func_transform():
        raise RuntimeError(
            "complexnorm cannot update running statistics under torch.func transforms. Call "
            ".eval(), or build the layer with track_running_stats=False."
        )
    if batch.samples == 0 and group is None:
        return None
    if not torch.compiler.is_compiling() and is_recomputing():
        return None
    momentum = running.momentum
    if conventions is _OURS and isinstance(momentum, float) and 0 <= momentum <= 1:
        return running  # the usual case has nothing to spell out
    if momentum is None and running.counter is not None:
        momentum = (running.counter + 1).to(torch.promote_types(running.mean.dtype, torch.float32))
        momentum = momentum.reciprocal()
    else:
        check_momentum(momentum)
        if isinstance(momentum, Tensor):
            # A blocking copy from the host would wait for the device at every step.
            momentum = momentum.detach().to(running.mean.device, non_blocking=momentum.is_cpu)
    stored_eps = eps if conventions.eps_in_running else 0.0
    correction = int(conventions.running_unbiased)
    return Running(running.mean, running.cov, momentum, running.counter, correction, stored_eps)


def _choose_route(call: Call) -> Route:
    if under_func_transform() or under_forward_ad() or is_jit_tracing():
        return _reference.run
    x = call.batch.parts[0]
    route = _eager.run if has_kernels(x.device) else _reference.run
    if not torch.compiler.is_compiling():
        return route
    if call.group is not None:
        # A collective inside an autograd Function cannot be traced, so the graph breaks here.
        return torch.compiler.disable(route)  # type: ignore[no-any-return]
    return (
        _reference.run if route is _reference.run or torch.onnx.is_in_onnx_export() else _traced.run
    )
