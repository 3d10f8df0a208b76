"""Tells a fused activation which tensors its norm has activated already."""

from torch import Tensor, nn

from .._core.torch_private import current_backward, version_of

_ATTRIBUTE = "_complexnorm_receipt"

# The ids of the receipts that are still to be redeemed. Compiled code cannot look at a storage, but
# it can see whether this is empty.
outstanding: set[int] = set()


class _Receipt:
    """It lies on the storage, so that it also holds for the aliases that torch makes unasked."""

    def __init__(self, tensor: Tensor, activation: nn.Module) -> None:
        self.activation, self.version = id(activation), version_of(tensor)
        self.redeemed_in: int | None = None
        self._outstanding = outstanding  # which is gone from the module when Python shuts down
        outstanding.add(id(self))

    def __del__(self) -> None:
        self._outstanding.discard(id(self))


def issue(tensor: Tensor, activation: nn.Module) -> None:
    setattr(tensor.untyped_storage(), _ATTRIBUTE, _Receipt(tensor, activation))


def redeem(tensor: Tensor, activation: nn.Module) -> bool:
    """Whether `activation` must let the tensor pass.

    That is once only, as its result is the same tensor and may come to it again. But a backward
    that replays the activation for a checkpoint may redeem the receipt anew.
    """
    if type(tensor) is not Tensor:
        return False
    try:
        receipt = getattr(tensor.untyped_storage(), _ATTRIBUTE, None)
    except RuntimeError:  # it has no storage, as under torch.func
        return False
    if receipt is None or receipt.activation != id(activation):
        return False
    backward = current_backward()
    is_replay = backward not in (-1, receipt.redeemed_in)
    if receipt.version != version_of(tensor) or not (receipt.redeemed_in is None or is_replay):
        return False
    receipt.redeemed_in = backward
    outstanding.discard(id(receipt))
    return True
