"""2x2 linear algebra by elementwise operations, which a GPU's BLAS would be very slow at.

A vector is a tensor (2, ...). A matrix is its two columns, and an affine map has its offset as a
third. In a product, the left factor is a tuple of columns, and the right one a stacked tensor.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.torch_private import (
    constant_when_compiled,
    hidden_from_modes,
    is_traced,
    under_forward_ad,
    under_mode,
)

Columns = Sequence[Tensor]


def may_overwrite(temporary: Tensor) -> bool:
    """Tell whether nothing records the operations, or keeps their results."""
    is_observed = torch.is_grad_enabled() or is_traced() or under_mode() or under_forward_ad()
    return type(temporary) is Tensor and not is_observed


def evaluate(f: Columns, vector: Tensor, added_to: Tensor | None = None) -> Tensor:
    """Apply the linear or affine map `f`, and add the temporary `added_to`, which may be reused."""
    re, im = vector.unbind()
    out = None
    if may_overwrite(vector):  # left to itself, torch would lay the result out like f
        out = torch.empty_like(vector) if added_to is None else added_to
    if added_to is None:
        y = torch.mul(re, f[0], out=out)
    else:
        y = torch.addcmul(added_to, re, f[0], out=out)
    y = torch.addcmul(y, im, f[1], out=out)
    # Apart, since the CPU does not vectorise an operation that broadcasts two operands.
    return torch.add(y, f[2], out=out) if len(f) == 3 else y


def times(matrix: Columns, columns: Tensor) -> Tensor:
    re, im = columns.chunk(2, 1)
    return torch.addcmul(re * matrix[0], im, matrix[1])


def compose(outer: Columns, inner: Tensor) -> Columns:
    """Return the affine map that applies `inner`, and then `outer`."""
    of_re, of_im, offset = times(outer, inner).unbind()
    return of_re, of_im, offset + outer[2] if len(outer) == 3 else offset


def matrix_of(xx: Tensor, xy: Tensor, yx: Tensor, yy: Tensor) -> Tensor:
    return torch.unflatten(torch.stack([xx, yx, xy, yy]), 0, (2, 2))


def diagonal_matrix(xx: Tensor, yy: Tensor) -> Tensor:
    zero = torch.zeros_like(xx)
    return matrix_of(xx, zero, zero, yy)


_answers: dict[torch.device, bool] = {}


def beside_float64(tensor: Tensor) -> Tensor:
    """Move the tensor to the CPU if its own device has no float64."""
    return tensor if tensor.is_cpu or has_float64(tensor.device) else tensor.cpu()


@constant_when_compiled
def has_float64(device: torch.device) -> bool:
    if device not in _answers:
        _answers[device] = _can_add_float64(device)
    return _answers[device]


def _can_add_float64(device: torch.device) -> bool:
    """Apple's GPUs refuse to allocate float64, and some of Intel's only to compute with it."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or device.type != accelerator.type:  # a meta or a fake tensor
        return True
    try:
        with hidden_from_modes():
            torch.ones(1, dtype=torch.float64, device=device).add_(1)
    except torch.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError):
        return False
    return True
