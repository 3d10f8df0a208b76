"""Decides how a call runs that the autograd unit has handed back."""

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._core import torch_private as private
from .._core.call import BATCH, SPLIT, WHITEN, Call
from .._core.packing import Tensors
from .._kernels.loader import has_kernels


def suits_kernels(call: Call) -> bool:
    """Tell whether the kernels can run the call, and nobody needs to see its arithmetic."""
    input, _, spec, state = call
    is_transformed = private.under_func_transform() or private.has_tangent(sum(state, input))
    if is_transformed or not (spec.centre and spec.scale):
        return False
    if spec.pooling != BATCH and input[0].numel() == 0:  # there is no set to give a kernel
        return False
    if is_compiling():
        # Private ops may change, so an exported program holds only the public one.
        is_public = spec.pooling == BATCH and spec.statistic in (WHITEN, SPLIT)
        if private.is_exporting() and (spec.process_group is not None or not is_public):
            return False
        if torch.onnx.is_in_onnx_export():
            return False
    elif private.is_jit_tracing():
        return False
    elif spec.update and any(map(_is_lazy, state.running_mean + state.running_cov)):
        return False  # an op cannot write to a list of those
    return all(map(_are_alike, state[:4])) and has_kernels(input[0].device)


def is_watched(tensors: Tensors) -> bool:
    """Tell whether a compiler, a mode or one of the tensors expects to see what is done."""
    return is_compiling() or private.under_mode() or not all(map(is_ordinary, tensors))


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and not _is_lazy(tensor)


def _is_lazy(tensor: Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()


def _are_alike(entries: Tensors) -> bool:
    """The kernels read a matrix from separate tensors only if those share dtype and stride."""
    return len(entries) < 2 or all(
        t.dtype == entries[0].dtype and t.stride() == entries[0].stride() for t in entries[1:]
    )
