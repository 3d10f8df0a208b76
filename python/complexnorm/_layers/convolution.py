"""The complex convolutions: their arguments and their parameters."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.types import Device

from .base import check_dtype, find_proxy, real_dtype, record_call
from .block_convolution import Convolution, block_weight

Sizes = int | Sequence[int]
PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]


class ComplexConv(Convolution):
    """Holds the real view of the parameters of its namesake in torch."""

    _namesake: ClassVar[type[Any]]
    weight: nn.Parameter
    bias: nn.Parameter | None

    def _set_up(
        self, device: Device, dtype: torch.dtype | None, layout: str | None, *arguments: object
    ) -> None:
        namesake = self._namesake(*arguments, device="meta")  # which checks the arguments
        self._take_settings(namesake, layout)
        options: Any = {"device": device, "dtype": real_dtype(check_dtype(dtype))}
        for name in ("weight", "bias"):
            like = getattr(namesake, name)
            self.register_parameter(
                name, like if like is None else nn.Parameter(torch.empty(*like.shape, 2, **options))
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw both parts as torch's layer does with a complex dtype."""
        bound = max(1, math.prod(self.weight.shape[1:-1])) ** -0.5
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Any, imag: Any = None, output_size: Any = None) -> Any:
        """Take a complex tensor, a real one in the layer's layout, or the parts `re` and `im`.

        The result has the input's form. A transposed layer also takes torch's `output_size`.
        """
        if (proxy := find_proxy(input)) is not None:
            return record_call(self, proxy, input, imag, output_size)
        return self._compute(input, imag, output_size)

    _forward = forward

    def _block(self, as_halves: bool) -> tuple[Tensor, Tensor | None]:
        self._check_constraints()
        (re, im), bias = self.weight.unbind(-1), self.bias
        weight = block_weight([re, -im, im, re], self.transposed, as_halves)
        return weight, bias if bias is None else (bias.t() if as_halves else bias).flatten()

    def _check_constraints(self) -> None:
        """These would constrain the real view, which is another matrix than the complex weight."""
        lists: Any = self._modules.get("parametrizations", {})
        names = [type(each).__name__ for name in lists for each in lists[name]]
        if "weight_u" in self._buffers or "_SpectralNorm" in names or "_Orthogonal" in names:
            raise ValueError(
                "spectral_norm and orthogonal need a complex weight. Use torch's convolution with "
                "a complex dtype."
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for key in (f"{prefix}weight", f"{prefix}bias"):
            if isinstance(value := state_dict.get(key), Tensor) and value.is_complex():
                state_dict[key] = torch.view_as_real(value.resolve_conj())
        super()._load_from_state_dict(state_dict, prefix, *rest)


class _Ordinary(ComplexConv):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        layout: str | None = None,
    ) -> None:
        super().__init__()
        sizes = in_channels, out_channels, kernel_size, stride, padding
        self._set_up(device, dtype, layout, *sizes, dilation, groups, bias, padding_mode)


class _Transposed(ComplexConv):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: PaddingMode = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        layout: str | None = None,
    ) -> None:
        super().__init__()
        sizes = in_channels, out_channels, kernel_size, stride, padding, output_padding
        self._set_up(device, dtype, layout, *sizes, groups, bias, dilation, padding_mode)


class ComplexConv2d(_Ordinary):
    """Computes what ``nn.Conv2d`` does with a complex dtype, as one real convolution.

    It takes torch's arguments, with complex channel counts. ``weight`` and ``bias`` are the real
    views of torch's, whose state dict it loads. The output has the input's form. It is
    channels-last for complex and ``"last"`` input, and has the input's memory format otherwise.

    Args:
        layout: ``"last"`` for real ``(N, C, ..., 2)``, ``"halves"`` for real ``(N, 2C, ...)``.

    Example:
        >>> cn.ComplexConv2d(4, 8, 3)(torch.randn(2, 4, 5, 5, dtype=torch.complex64)).shape
        torch.Size([2, 8, 3, 3])
    """

    _namesake = nn.Conv2d


class ComplexConv1d(_Ordinary):
    """As :class:`ComplexConv2d`, for ``nn.Conv1d``.

    Example:
        >>> cn.ComplexConv1d(4, 8, 2, layout="halves")(torch.randn(1, 8, 3)).shape
        torch.Size([1, 16, 2])
    """

    _namesake = nn.Conv1d


class ComplexConv3d(_Ordinary):
    """As :class:`ComplexConv2d`, for ``nn.Conv3d``.

    Example:
        >>> cn.ComplexConv3d(4, 8, 2, layout="halves")(torch.randn(1, 8, 3, 3, 3)).shape
        torch.Size([1, 16, 2, 2, 2])
    """

    _namesake = nn.Conv3d


class ComplexConvTranspose1d(_Transposed):
    """As :class:`ComplexConv2d`, for ``nn.ConvTranspose1d``.

    Example:
        >>> cn.ComplexConvTranspose1d(4, 8, 2, layout="halves")(torch.randn(1, 8, 3)).shape
        torch.Size([1, 16, 4])
    """

    _namesake = nn.ConvTranspose1d


class ComplexConvTranspose2d(_Transposed):
    """As :class:`ComplexConv2d`, for ``nn.ConvTranspose2d``.

    Example:
        >>> cn.ComplexConvTranspose2d(4, 8, 2, layout="halves")(torch.randn(1, 8, 3, 3)).shape
        torch.Size([1, 16, 4, 4])
    """

    _namesake = nn.ConvTranspose2d


class ComplexConvTranspose3d(_Transposed):
    """As :class:`ComplexConv2d`, for ``nn.ConvTranspose3d``.

    Example:
        >>> cn.ComplexConvTranspose3d(4, 8, 2, layout="halves")(torch.randn(1, 8, 3, 3, 3)).shape
        torch.Size([1, 16, 4, 4, 4])
    """

    _namesake = nn.ConvTranspose3d
