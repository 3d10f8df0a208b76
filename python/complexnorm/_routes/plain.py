"""The plain route: `_reference` under autograd, or as one node with its closed-form backward."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from .._core.call import BackwardCall, Call, Gradients
from .._core.packing import Tensors
from .._core.torch_private import under_forward_ad, under_func_transform, without_view_tracking
from .._reference import layer as reference
from .._reference.algebra import may_overwrite
from .._reference.forms import is_traced
from .._reference.statistics import Moments
from .autograd import backwards, differentiable, records_graph


def forward(call: Call) -> tuple[Tensors, Moments | None]:
    """Also returns the batch's moments, if it has used them."""
    if call.settings.process_group is not None and (under_func_transform() or under_forward_ad()):
        raise RuntimeError(
            "complexnorm cannot use torch.func or forward AD on a synchronised layer"
        )
    native, moments = call.unpacked(), None
    if call.settings.inplace:  # the caller overwrites the input
        native.settings = replace(call.settings, inplace=False)
    # Tracers and transforms derive their own backward from the arithmetic.
    if is_traced() or under_forward_ad():
        output, _, moments = reference.forward(native)
        return output, moments

    def run(native: Call) -> Tensors:
        nonlocal moments
        with _cheaply(native.input):
            output, native.statistics, moments = reference.forward(native)
        return output

    output = differentiable(native, run, _BACKWARDS) if records_graph(native) else run(native)
    return output, moments


def _backward(call: BackwardCall) -> Gradients:
    with _cheaply(call.grad_output):
        return reference.backward(call)


def _cheaply(samples: Tensors) -> AbstractContextManager[None]:
    return without_view_tracking() if may_overwrite(samples[0]) else nullcontext()


_BACKWARDS = backwards(direct=_backward, visible=_backward)
