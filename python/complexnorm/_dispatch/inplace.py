"""The rules of in-place use. Autograd has most of them too, but applies them after the write."""

import warnings

import torch
from torch import Tensor

from .._backends import ops
from .._core.call import Call, backward_reads_samples
from .._core.packing import Tensors
from .._core.torch_private import (
    Watch,
    base_of,
    hidden_from_modes,
    is_capturing,
    is_fake,
    is_ordinary,
    is_restricted_view,
    under_make_fx,
)

WITH_RELU = (
    "inplace=True cannot be combined with ReLU, because backward cannot recover the negative side "
    "from the output. Use LeakyReLU or PReLU, or inplace=False."
)

_warned_of_copy = False


def check(call: Call) -> None:
    """Refuse what cannot be overwritten."""
    if call.spec.negative_slope == 0:
        raise ValueError(WITH_RELU)
    if torch.compiler.is_compiling():
        return
    parts = call.input
    if len(parts) == 2 and parts[0] is parts[1]:
        _refuse("is the same tensor twice")
    for part in parts:
        if any(n > 1 and step == 0 for n, step in zip(part.shape, part.stride(), strict=True)):
            _refuse("has overlapping memory")
        if part.is_inference() and not torch.is_inference_mode_enabled():
            _refuse("was made in inference mode")
    for part in parts if any(call.needs()) else ():
        base = base_of(part)
        if (part.is_leaf and part.requires_grad) or (base.is_leaf and base.requires_grad):
            _refuse("is a leaf that requires a gradient, or a view of one")
        # Every result of a subclass's op is a view, which its user cannot help.
        if base is not part and len(parts) == 2 and type(part) is Tensor:
            _refuse("is a pair of views while gradients are needed")
        if base is not part and is_restricted_view(part):
            _refuse(
                "is a view that autograd protects, as the outputs of chunk and of module hooks are"
            )


def _refuse(reason: str) -> None:
    raise RuntimeError(
        f"inplace=True cannot overwrite this input: it {reason}. Pass a clone, or inplace=False."
    )


def out_of_place(call: Call) -> Call:
    """Return the call, or for one in place the same on a clone that its backward can keep."""
    if not call.spec.inplace:
        return call
    check(call)
    clones = tuple([part.clone() for part in call.input])
    return Call(clones, call.form, call.spec._replace(inplace=False), call.state)


def deliver(call: Call, output: Tensors) -> Tensors:
    """Return the output, or for a call in place the input, into which it has been copied."""
    if not call.spec.inplace:
        return output
    for x, y in zip(call.input, output, strict=True):
        x.copy_(y)
    return call.input


def can_be_one_node(call: Call) -> bool:
    """Tell whether backward may use the output. Never while tracing: that depends on values."""
    if torch.compiler.is_compiling() or under_make_fx() or is_fake(call.input[0]):
        return False
    is_view = any(base_of(part) is not part for part in call.input)
    if len(call.input) == 2 and is_view and any(call.needs()):
        return False  # an autograd Function can overwrite a view only if it is its one output
    has_memory = all(type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ for x in call.input)
    return has_memory and all(map(is_ordinary, sum(call.state, ())))


def moments_for_test(call: Call) -> Tensor | None:
    """Return the input's moments, if the test of `can_work_from_output` needs them."""
    _, needs_weight, _, _ = call.needs()
    if not needs_weight or is_capturing(call.input[0]):
        return None
    with hidden_from_modes():
        return ops.moments_of(call)


def copy_for_backward(call: Call, moments: Tensor | None) -> Tensors:
    """Clone the input if backward needs it, and could not recover it from the output."""
    global _warned_of_copy
    if not (any(call.needs()) and backward_reads_samples(call)) or can_work_from_output(
        call, moments
    ):
        return ()
    if not _warned_of_copy:
        _warned_of_copy = True
        warnings.warn(
            "complexnorm: an in-place layer cannot be inverted accurately: its weight is zero, "
            "nearly singular or small beside the bias, a slope is not positive, or a channel is "
            "nearly silent. While that lasts the layer keeps a copy of its input: results are "
            "right, but no memory is saved.",
            stacklevel=2,
        )
    return tuple([part.detach().clone() for part in call.input])


def can_work_from_output(call: Call, moments: Tensor | None) -> bool:
    """Test the weight, the slope and the size of the whitened samples, which waits for a GPU."""
    if is_capturing(call.input[0]):  # it cannot wait. There an unsafe channel gets NaN gradients.
        return True
    with hidden_from_modes():  # the answer changes no value, so they need not see the question
        return ops.is_invertible(call, moments)


def check_unchanged(watches: list[Watch]) -> None:
    """Raise if the output was written to, as by a checkpoint that overwrites it again."""
    if watches and torch.compiler.is_compiling():  # compiled autograd would ask a fake tensor
        torch.compiler.disable(check_unchanged)(watches)
    elif any(was_written() for was_written in watches):
        raise RuntimeError(
            "complexnorm: an in-place layer's output, which its backward works from, has been "
            "modified by an inplace operation"
        )
