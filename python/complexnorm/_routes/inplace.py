"""The rules of in-place use. Autograd has most of them too, but applies them after the write."""

import warnings

import torch
from torch import Tensor

from .._core.call import Call
from .._core.torch_private import (
    Watch,
    hidden_from_modes,
    is_capturing,
    is_restricted_view,
    view_base,
)
from .._kernels import launch

PLAIN_RELU = (
    "inplace=True cannot be combined with ReLU, because backward cannot recover the negative side "
    "from the output. Use LeakyReLU or PReLU, or inplace=False."
)

_warned_of_copy = False


def check_writable(call: Call, records_graph: bool) -> None:
    parts = call.input
    if len(parts) == 2 and parts[0] is parts[1]:
        _refuse("is the same tensor twice")
    for part in parts:
        if any(n > 1 and step == 0 for n, step in zip(part.shape, part.stride(), strict=True)):
            _refuse("has overlapping memory")
        if part.is_inference() and not torch.is_inference_mode_enabled():
            _refuse("was made in inference mode")
        if not records_graph:
            continue
        base = view_base(part)
        owner = part if base is None else base
        if (part.is_leaf and part.requires_grad) or (owner.is_leaf and owner.requires_grad):
            _refuse("is a leaf that requires a gradient, or a view of one")
        # Every result of a subclass's op is a view, which its user cannot help.
        if base is not None and len(parts) == 2 and type(part) is Tensor:
            _refuse("is a pair of views while gradients are needed")
        if base is not None and is_restricted_view(part):
            _refuse(
                "is a view that autograd protects, as the outputs of chunk and of module hooks are"
            )


def _refuse(reason: str) -> None:
    raise RuntimeError(
        f"inplace=True cannot overwrite this input: it {reason}. Pass a clone, or inplace=False."
    )


def can_work_from_output(call: Call) -> bool:
    """Whether backward can do without the input. The parameters must be plain tensors."""
    global _warned_of_copy
    # Graph capture cannot wait for the test. There an unsafe channel gets NaN gradients.
    if is_capturing(call.input[0]) or _is_invertible(call):
        return True
    if not _warned_of_copy:
        _warned_of_copy = True
        warnings.warn(
            "complexnorm: an in-place layer's weight or slope cannot be inverted accurately (it is "
            "zero, nearly singular, small beside the bias, or a slope is not positive). While that "
            "lasts the layer keeps a copy of its input: results are right, but no memory is saved.",
            stacklevel=2,
        )
    return False


def _is_invertible(call: Call) -> bool:
    """Test the weight and the slope, which waits for a GPU."""
    with hidden_from_modes():  # the answer changes no value, so they need not see the question
        return bool(launch.test_invertibility(call))


def check_unchanged(watches: list[Watch]) -> None:
    """A checkpoint's replay counts as a change if it overwrites the same tensors again."""
    if torch.compiler.is_compiling():  # compiled autograd would ask a fake tensor
        torch.compiler.disable(check_unchanged)(watches)
    elif any(was_written() for was_written in watches):
        raise RuntimeError(
            "complexnorm: an in-place layer's output, which its backward works from, has been "
            "modified by an inplace operation"
        )
