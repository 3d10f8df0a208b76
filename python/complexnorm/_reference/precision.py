"""Where the float64 work is done: on the tensor's own device if it can, and else on the CPU."""

import torch
from torch import Tensor

from .._core.torch_private import constant_when_compiled, hidden_from_modes

_answers: dict[torch.device, bool] = {}


def beside_float64(tensor: Tensor) -> Tensor:
    """On a device that has float64, to which an operation can then promote it."""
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
