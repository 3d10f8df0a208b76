"""The one place that decides how a call runs."""

from typing import Literal

import torch
from torch.compiler import is_compiling, is_exporting

from .._core.call import BATCH, BackwardCall, Call
from .._core.torch_private import (
    is_batched_gradient,
    is_jit_tracing,
    under_forward_ad,
    under_func_transform,
    under_mode,
)
from .._kernels.loader import binary_for, has_kernels
from .._kernels.ops import has_public_op

# direct   The kernels, without torch's dispatcher. For plain tensors, while nothing is watching.
# visible  The kernels, as torch ops that have autograd. For compile, export, modes and subclasses.
# plain    Plain PyTorch. For devices without kernels, and for what needs to see the arithmetic.
Route = Literal["direct", "visible", "plain"]


def forward_route(call: Call) -> Route:
    settings = call.settings
    if under_func_transform() or under_forward_ad() or not (settings.centre and settings.scale):
        return "plain"
    if settings.pooling != BATCH and call.input[0].numel() == 0:  # there is no set to give a kernel
        return "plain"
    if is_compiling():
        beyond_export = is_exporting() and not has_public_op(settings)  # private ops may change
        if beyond_export or torch.onnx.is_in_onnx_export() or not has_kernels(call.input[0].device):
            return "plain"
        return "visible"
    binary = binary_for(call.input[0])
    if binary is None or is_jit_tracing():
        return "plain"
    update = call.update
    if under_mode() or not binary.are_plain(
        call.input,
        call.weight,
        call.bias,
        call.slope,
        call.running_mean,
        call.running_cov,
        () if update is None else update.counters + update.momentum_tensor,
    ):
        return "visible"
    return "direct"


def backward_route(call: BackwardCall) -> Route:
    """For a forward that is one node of autograd's graph."""
    if torch.is_grad_enabled() or under_func_transform() or under_forward_ad():
        return "plain"
    if is_compiling():
        return "visible"
    g = call.grad_output
    if is_batched_gradient(g[0]):
        return "plain"
    binary = binary_for(g[0])
    if (
        binary is None
        or under_mode()
        or not binary.are_plain(
            g, call.saved, (call.statistics,), call.weight, call.bias, call.slope
        )
    ):
        return "visible"
    return "direct"
