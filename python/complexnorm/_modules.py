"""The native layers."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._base import Norm, real_dtype, statistics_dtype
from ._call import Parameters, Running
from ._checks import Input, check_eps, check_input, check_integer, check_layout, check_momentum
from ._collectives import GroupHandle
from ._compat.checkpoints import foreign_checkpoint_error
from ._inplace import PLAIN_RELU
from ._routing import normalize

Activation = nn.ReLU | nn.LeakyReLU | nn.PReLU


def _check_activation(activation: Activation | None, channels: int, inplace: bool) -> None:
    if activation is None:
        return
    # The kernels stand in for its forward, so a subclass must not have one of its own.
    fusable = (nn.ReLU.forward, nn.LeakyReLU.forward, nn.PReLU.forward)
    if getattr(type(activation), "forward", None) not in fusable:
        raise TypeError(
            f"activation must be None, nn.ReLU(), nn.LeakyReLU() or nn.PReLU(), got {activation!r}"
        )
    if isinstance(activation, nn.PReLU):
        if activation.num_parameters not in (1, channels):
            raise ValueError(
                f"activation must have 1 or {channels} slopes, one for each complex channel, got "
                f"{activation.num_parameters}"
            )
    elif inplace and getattr(activation, "negative_slope", 0) == 0:
        raise ValueError(PLAIN_RELU)


class ComplexBatchNorm(Norm):
    """Whitens each complex channel, then applies a learned 2x2 weight, a bias and an activation.

    The input is a complex tensor ``(N, C, ...)``, a tuple ``(re, im)`` of that shape, or a real
    tensor in the given ``layout``. The output has the input's form, dtype and memory format.

    Args:
        num_features: The number of complex channels C, in every layout.
        eps: Added to the covariance's diagonal; positive.
        momentum: Each batch's share in the running statistics, or None for their plain mean.
        affine: Whether to learn ``weight`` and ``bias``.
        track_running_stats: Whether to keep running statistics, and use them in eval mode.
        device: Where to put the state.
        dtype: The precision of the state, which is always real.
        whiten: If False, each part is normalised on its own, as by two real batch norms.
        layout: ``"last"`` for real ``(N, C, ..., 2)``, ``"halves"`` for real ``(N, 2C, ...)``.
        channel_dim: The channel axis of the complex shape.
        activation: ``nn.ReLU()``, ``nn.LeakyReLU(s)`` or ``nn.PReLU()``, fused and applied to each
            part.
        inplace: Overwrite the input, and let backward work from the output.
        use_global_stats: Use the running statistics, and never update them, in training mode too.
    """

    _version = 2  # of the stored format; every other library's layer has torch's default of 1
    _ranks: tuple[int, ...] | None = None  # of the complex shapes that are accepted

    weight: nn.Parameter | None
    bias: nn.Parameter | None
    running_mean: Tensor | None
    running_cov: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        whiten: bool = True,
        layout: str | None = None,
        channel_dim: int = 1,
        activation: Activation | None = None,
        inplace: bool = False,
        use_global_stats: bool = False,
    ) -> None:
        super().__init__()
        check_integer("num_features", num_features)
        if num_features < 1:
            raise ValueError(f"num_features must be at least 1, got {num_features}")
        check_eps(eps)
        if momentum is not None:
            check_momentum(momentum)
        check_layout(layout)
        check_integer("channel_dim", channel_dim)
        _check_activation(activation, num_features, inplace)
        self.num_features = int(num_features)
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        self.track_running_stats = track_running_stats
        self.whiten = bool(whiten)
        self.layout = layout
        self.channel_dim = int(channel_dim)
        self.inplace = inplace
        self.use_global_stats = use_global_stats
        self._create_state(device, torch.get_default_dtype() if dtype is None else dtype)
        self._is_frozen(track_running_stats)
        if activation is not None and (device is not None or dtype is not None):
            activation.to(device=device, dtype=dtype and real_dtype(dtype))
        self.activation = activation
        self.reset_parameters()

    def _create_state(self, device: torch.device | str | int | None, dtype: torch.dtype) -> None:
        if not (isinstance(dtype, torch.dtype) and real_dtype(dtype).is_floating_point):
            raise TypeError(f"dtype must be a floating or complex torch.dtype, got {dtype!r}")
        c = self.num_features
        for name, shape in {"weight": (c, 2, 2) if self.whiten else (c, 2), "bias": (c, 2)}.items():
            tensor = torch.empty(shape, device=device, dtype=real_dtype(dtype))
            self.register_parameter(name, nn.Parameter(tensor) if self.affine else None)
        buffers = {
            "running_mean": torch.empty((c, 2), device=device, dtype=statistics_dtype(dtype)),
            "running_cov": torch.empty((c, 2, 2), device=device, dtype=statistics_dtype(dtype)),
            "num_batches_tracked": torch.empty((), device=device, dtype=torch.int64),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor if self.track_running_stats else None)

    def reset_running_stats(self) -> None:
        """Return to the statistics of ``torch.randn(dtype=complex)``."""
        if self.running_mean is not None:
            self.running_mean.zero_()
        if self.running_cov is not None:
            self.running_cov.zero_().diagonal(dim1=1, dim2=2).fill_(0.5)
        if self.num_batches_tracked is not None:
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        """Return to a new layer's statistics, weight and bias."""
        self.reset_running_stats()
        with torch.no_grad():
            if self.weight is not None:
                self.weight.fill_(math.sqrt(0.5))
                if self.whiten:
                    self.weight[:, 0, 1] = self.weight[:, 1, 0] = 0
            if self.bias is not None:
                self.bias.zero_()

    def forward(self, input: Input) -> Any:
        batch = check_input(input, self.layout, self.channel_dim)
        if self._ranks is not None and batch.rank not in self._ranks:
            expected = " or ".join(f"{rank}D" for rank in self._ranks)
            raise ValueError(f"expected {expected} complex input (got {batch.rank}D input)")
        if batch.channels != self.num_features:
            raise ValueError(
                f"input must have num_features={self.num_features} complex channels on axis "
                f"{self.channel_dim}, got {batch.channels} in shape {tuple(batch.parts[0].shape)}"
            )

        weight, bias, mean, cov, counter = self._state()
        learning = not self._is_frozen(mean is not None) and self.training
        running = None
        if mean is not None and cov is not None and (self.track_running_stats or not learning):
            running = Running(mean, cov, self.momentum, counter)
        return normalize(
            batch,
            Parameters(weight, bias, *self._slopes()),
            running,
            learning or running is None,
            self.eps,
            whiten=self.whiten,
            inplace=self.inplace,
            group=self._peers() if learning else None,
        )

    def _state(self) -> tuple[Tensor | None, ...]:
        parameters, buffers = self._parameters, self._buffers
        try:
            return (
                parameters["weight"],
                parameters["bias"],
                buffers["running_mean"],
                buffers["running_cov"],
                buffers["num_batches_tracked"],
            )
        except KeyError:  # one is parametrised, say, which leaves the ten times slower getattr
            return (
                self.weight,
                self.bias,
                self.running_mean,
                self.running_cov,
                self.num_batches_tracked,
            )

    def _slopes(self) -> tuple[Tensor | None, float | None]:
        """The activation's learned slope, or its fixed one."""
        activation = self.activation
        if activation is None:
            return None, None
        _check_activation(activation, self.num_features, self.inplace)  # it may have been replaced
        if isinstance(activation, nn.PReLU):
            return activation.weight, None
        return None, activation.negative_slope if isinstance(activation, nn.LeakyReLU) else 0.0

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        error = foreign_checkpoint_error(state_dict, prefix, metadata.get("version"))
        if error is None:
            super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        else:
            rest[-1].append(error)  # load_state_dict raises these, strict or not

    def extra_repr(self) -> str:
        always = ("eps", "momentum", "affine", "track_running_stats")
        defaults = ComplexBatchNorm.__init__.__kwdefaults__ or {}
        changed = [k for k, v in defaults.items() if k != "activation" and getattr(self, k) != v]
        settings = (f"{name}={getattr(self, name)!r}" for name in (*always, *changed))
        return ", ".join([str(self.num_features), *settings])


class ComplexBatchNorm1d(ComplexBatchNorm):
    """:class:`ComplexBatchNorm` for complex shapes ``(N, C)`` and ``(N, C, L)``."""

    _ranks = (2, 3)


class ComplexBatchNorm2d(ComplexBatchNorm):
    """:class:`ComplexBatchNorm` for the complex shape ``(N, C, H, W)``."""

    _ranks = (4,)


class ComplexBatchNorm3d(ComplexBatchNorm):
    """:class:`ComplexBatchNorm` for the complex shape ``(N, C, D, H, W)``."""

    _ranks = (5,)


class SyncComplexBatchNorm(ComplexBatchNorm):
    """:class:`ComplexBatchNorm` with batch statistics pooled over a process group.

    It takes the same arguments, and ``process_group``, where None is the default group. It
    communicates only while it trains, and without torch.distributed it is the plain layer.
    """

    # Not *args: nn.utils.skip_init looks for `device` in the signature.
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        process_group: dist.ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **options
        )
        self._sync = GroupHandle(process_group)

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        return self._sync.group if self._sync else None

    @process_group.setter
    def process_group(self, group: dist.ProcessGroup | None) -> None:
        self._sync = GroupHandle(group)


PLAIN_LAYERS = (ComplexBatchNorm, ComplexBatchNorm1d, ComplexBatchNorm2d, ComplexBatchNorm3d)

# Pickles then name the package, and outlive any move of this file.
for _layer in (*PLAIN_LAYERS, SyncComplexBatchNorm):
    _layer.__module__ = "complexnorm"
