"""The native layer and RMS norms."""

import math
from collections.abc import Sequence

import torch
from torch.types import Device

from .._core.call import RMS, ROWS, Form, Spec, State
from .._core.checks import check_eps, check_layout, check_normalized_shape
from .._core.forms import Input
from .._dispatch.normalize import normalize
from .native import NativeNorm

_SHOWN = ("eps", "elementwise_affine")


class RowNorm(NativeNorm):
    """The base of layer and RMS norm, which pool the last axes and have parameters per value."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float,
        elementwise_affine: bool,
        layout: str | None,
    ) -> None:
        super().__init__()
        check_layout(layout)
        self.normalized_shape = check_normalized_shape(normalized_shape)
        self.eps = check_eps(eps)
        self.elementwise_affine = elementwise_affine
        self.layout = layout

    def _compute(self, input: Input) -> Input:
        self._check_new_weight()
        form = Form(check_layout(self.layout), -1, row=self.normalized_shape)
        spec, state = self._describe()
        return normalize(input, form, spec, state)

    def _channels(self) -> int:
        return math.prod(self.normalized_shape)

    def _describe(self) -> tuple[Spec, State]:
        return Spec(check_eps(self.eps), self._statistic(), ROWS), self._affine_state()


class ComplexLayerNorm(RowNorm):
    """Whitens over the last axes, then applies a learned 2x2 weight and a bias to each value.

    With the mean and the 2x2 covariance V of the values in those axes, as columns (re, im)::

        output = weight (V + eps I)^(-1/2) (input - mean) + bias

    The input is a complex tensor ``(..., *normalized_shape)``, a tuple ``(re, im)`` of that shape,
    or a real tensor in the given ``layout``. The output has the input's form and dtype.

    Args:
        normalized_shape: The complex shape of the last axes, in every layout.
        eps: Added to the covariance's diagonal; positive.
        elementwise_affine: Whether to learn ``weight`` and ``bias``.
        bias: If False, only the weight is learned.
        device: Where to put the parameters.
        dtype: The precision of the parameters, which are always real.
        whiten: If False, each part is normalised on its own, as by two real layer norms.
        circular: Divide by one real number, and learn a real gain. That keeps the phase, whatever
            ``whiten`` is.
        layout: ``"last"`` for a further real axis of 2, or ``"halves"`` for a real tensor in which
            the first normalised axis is twice as long.

    Example:
        >>> cn.ComplexLayerNorm(64)(torch.randn(2, 50, 64, dtype=torch.complex64)).shape
        torch.Size([2, 50, 64])
    """

    _replaces = ("layer",)

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        whiten: bool = True,
        circular: bool = False,
        layout: str | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, layout)
        self.whiten = bool(whiten)
        self.circular = bool(circular)
        learned = {"weight": elementwise_affine, "bias": elementwise_affine and bias}
        self._create_parameters(self.normalized_shape, learned, device, dtype)
        self.reset_parameters()

    def extra_repr(self) -> str:
        return self._repr_of(
            str(self.normalized_shape), _SHOWN, whiten=True, circular=False, layout=None
        )


class ComplexRMSNorm(RowNorm):
    """Divides by ``sqrt(mean(|input|^2) + eps)`` over the last axes, then applies a real gain.

    It keeps the phase. Input, output and arguments are those of :class:`ComplexLayerNorm`.

    Example:
        >>> z = torch.randn(2, 50, 64, dtype=torch.complex64)
        >>> torch.allclose(cn.ComplexRMSNorm(64)(z).angle(), z.angle(), atol=1e-6)
        True
    """

    _replaces = ("rms",)

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        layout: str | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, layout)
        learned = {"weight": elementwise_affine}
        self._create_parameters(self.normalized_shape, learned, device, dtype)
        self.reset_parameters()

    def _statistic(self) -> int:
        return RMS

    def extra_repr(self) -> str:
        return self._repr_of(str(self.normalized_shape), _SHOWN, layout=None)
