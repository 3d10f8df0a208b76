"""Folds a batch norm in eval mode into the convolution before it."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from .._backends.reference.inference import affine_map
from .._layers.activation import activation_of, is_plain_prelu, treats_all_values_alike
from .._layers.batch_norm import ComplexBatchNorm
from .._layers.block_convolution import Convolution, block_weight, join, reorder
from .._layers.convolution import ComplexConv
from .inference_layers import check_nothing_is_lost, plain_arithmetic


def fuse_conv_bn_eval(conv: nn.Module, norm: nn.Module) -> nn.Module:
    """Return a module for inference that computes ``norm(conv(input))`` in one real convolution.

    The norm's activation follows it. Neither argument is changed.

    Args:
        conv: One of complexnorm's convolutions.
        norm: A native batch norm in eval mode, with running statistics.

    Example:
        >>> conv, norm = cn.ComplexConv1d(4, 8, 3), cn.ComplexBatchNorm1d(8).eval()
        >>> z = torch.randn(2, 4, 10, dtype=torch.complex64)
        >>> torch.allclose(cn.fuse_conv_bn_eval(conv, norm)(z), norm(conv(z)), atol=1e-5)
        True
    """
    if not isinstance(conv, ComplexConv):
        raise TypeError(f"conv must be a convolution of complexnorm, got {type(conv).__name__}")
    if not isinstance(norm, ComplexBatchNorm):
        raise TypeError(f"norm must be a native ComplexBatchNorm, got {type(norm).__name__}")
    if norm.training:
        raise ValueError("norm must be in eval mode, as a batch's statistics cannot be folded")
    spec, state = norm._describe()
    if spec.batch_statistics:
        raise ValueError("norm must have running statistics, as a batch's cannot be folded")
    ndim = len(conv.stride) + 2
    if (
        norm.num_features != conv.out_channels
        or norm.channel_dim not in (1, 1 - ndim)
        or ndim not in (norm._ranks or [ndim])
        or len({conv.layout, norm.layout} - {None}) > 1
    ):
        raise ValueError(f"norm must suit the output of conv, got {norm!r} after {conv!r}")
    for name, layer in (("conv", conv), ("norm", norm)):
        check_nothing_is_lost("fuse_conv_bn_eval", name, layer)
    with torch.no_grad():
        like = next(conv.parameters()).new_empty(0, dtype=torch.float64)
        matrix, mean, offset = affine_map(spec, state, norm.num_features, like)
        offset = offset - (matrix @ mean.unsqueeze(-1)).squeeze(-1)
        return FoldedConv(conv, (matrix, offset), copy.deepcopy(activation_of(norm))).eval()


class FoldedConv(Convolution):
    """A real convolution and an activation. torch.fx and TorchScript see through it."""

    def __init__(
        self, conv: ComplexConv, then: tuple[Tensor, Tensor] | None = None, activation: Any = None
    ) -> None:
        """`then` is the float64 matrix and offset of each of the output's channels."""
        super().__init__()
        conv._check_constraints()
        self._take_settings(conv, conv.layout)
        self._needs_batch = then is not None  # as the norm did
        # The order that its own layout needs, so that an exported graph has nothing to rearrange.
        self.holds_halves = conv.layout == "halves" and conv.groups == 1
        re, im = conv.weight.unbind(-1)
        taps = torch.stack([re, -im, im, re], -1)
        bias: Tensor | None = conv.bias
        if then is not None:
            taps = (_for_each_tap(then[0], conv) @ taps.double().unflatten(-1, (2, 2))).flatten(-2)
            bias = then[1] + (0 if bias is None else (then[0] * bias.unsqueeze(1)).sum(-1))

        def parameter(value: Tensor) -> nn.Parameter:
            rounded = value.detach().to(re.dtype)
            if not value.is_meta and (rounded.isinf() & value.isfinite()).any():
                raise ValueError(f"conv must have a wider dtype, as folding overflows {re.dtype}")
            return nn.Parameter(rounded)

        self.weight = parameter(
            block_weight(list(taps.unbind(-1)), conv.transposed, self.holds_halves)
        )
        self.bias = (
            None if bias is None else parameter(join(bias[:, 0], bias[:, 1], 0, self.holds_halves))
        )
        # Where it can, the activation takes the convolution's real output as it is.
        self.slope = self.on_values = self.on_parts = None
        if is_plain_prelu(activation):
            slopes = activation.weight.expand(conv.out_channels)
            self.slope = parameter(join(slopes, slopes, 0, self.holds_halves))
        elif treats_all_values_alike(activation):
            self.on_values = activation
        elif activation is not None:
            self.on_parts = plain_arithmetic(None, activation, "halves", -1 - len(conv.stride))

    def forward(
        self, input: Tensor, imag: Tensor | None = None, output_size: list[int] | None = None
    ) -> Tensor:
        if not is_scripting():
            return self._compute(input, imag, output_size)  # type: ignore[no-any-return]
        assert imag is None and output_size is None, "TorchScript serves calls with one tensor"  # noqa: PT018
        return self._on_tensor(input, self.layout, list(self.output_padding))

    def _in_order(self, channels: Tensor, dim: int, as_halves: bool) -> Tensor:
        return channels if as_halves == self.holds_halves else reorder(channels, dim, as_halves)

    def _block(self, as_halves: bool) -> tuple[Tensor, Tensor | None]:
        dim, bias = -1 - len(self.stride), self.bias
        weight = self._in_order(self._in_order(self.weight, dim, as_halves), dim - 1, as_halves)
        return weight, bias if bias is None else self._in_order(bias, -1, as_halves)

    def _activate(self, y: Tensor, as_halves: bool) -> Tensor:
        dim = -1 - len(self.stride)
        if self.slope is not None:
            y = F.prelu(y, self._in_order(self.slope, -1, as_halves).to(y.dtype))
        if self.on_values is not None:
            y = self.on_values(y)
        if self.on_parts is not None:
            y = (
                self.on_parts(y)
                if as_halves
                else reorder(self.on_parts(reorder(y, dim, True)), dim, False)
            )
        return y


def _for_each_tap(matrices: Tensor, conv: ComplexConv) -> Tensor:
    """Shape the matrices of the output's channels to broadcast over the weight."""
    if conv.transposed:
        matrices = matrices.unflatten(0, (conv.groups, -1))
        matrices = matrices.repeat_interleave(conv.in_channels // conv.groups, 0)
    else:
        matrices = matrices.unsqueeze(1)
    return matrices.reshape(*matrices.shape[:2], *[1] * len(conv.stride), 2, 2)
