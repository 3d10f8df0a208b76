"""The native batch norms."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._core.call import Call, Settings, Update, statistic_for
from .._core.checks import (
    Input,
    check_eps,
    check_input,
    check_integer,
    check_layout,
    check_momentum,
)
from .._core.collectives import GroupHandle
from .._core.packing import Tensors
from .._libraries.checkpoints import foreign_checkpoint_error
from .activation import Activation, check_activation
from .base import assign, real_dtype, statistics_dtype, widen_statistics
from .fx import find_proxy, record_call
from .tracking import TrackingNorm


def _identity() -> Tensor:
    return torch.eye(2, dtype=torch.float64, device="cpu")


class ComplexBatchNorm(TrackingNorm):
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
        bias: If False, ``affine`` learns only the weight.
    """

    _version = 2  # of the stored format; every other library's layer has torch's default of 1
    # The numbers of axes that a complex input may have. Pickles hold this name.
    _ranks: tuple[int, ...] | None = None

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
        bias: bool = True,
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
        if activation is not None:
            check_activation(activation, num_features, inplace)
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
        if not bias:
            self.bias = None
        self._check_can_freeze(track_running_stats)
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
        self._assign(running_mean=0, running_cov=0.5 * _identity(), num_batches_tracked=0)

    def reset_parameters(self) -> None:
        """Return to a new layer's statistics, weight and bias."""
        self.reset_running_stats()
        self._assign(weight=math.sqrt(0.5) * (_identity() if self.whiten else 1), bias=0)

    def _assign(self, **values: Tensor | float) -> None:
        for name, value in values.items():
            if (target := getattr(self, name)) is not None:
                assign(target, torch.as_tensor(value, dtype=torch.float64, device="cpu"))

    def forward(self, input: Input) -> Any:
        if type(input) is not Tensor and (proxy := find_proxy(input)) is not None:
            return record_call(self, proxy, input)
        channel_dim, ranks = self.channel_dim, self._ranks
        tensors, layout, ndim, channels = check_input(input, self.layout, channel_dim)
        if ranks is not None and ndim not in ranks:
            expected = " or ".join(f"{rank}D" for rank in ranks)
            raise ValueError(f"expected {expected} complex input (got {ndim}D input)")
        if channels != self.num_features:
            raise ValueError(
                f"input must have num_features={self.num_features} complex channels on axis "
                f"{channel_dim}, got {channels} in shape {tuple(tensors[0].shape)}"
            )
        return self._run(self._describe(tensors, layout, channel_dim % ndim))

    _forward = forward

    def _describe(self, input: Tensors, layout: int, channel_dim: int) -> Call:
        weight, bias, mean, cov, counter = self._state()
        tracks = mean is not None and cov is not None
        learning = self.training
        if self.use_global_stats:
            self._check_can_freeze(tracks)
            learning = False
        settings = Settings(
            layout=layout,
            channel_dim=channel_dim,
            batch_statistics=learning or not tracks,
            eps=check_eps(self.eps),
            statistic=statistic_for(self.whiten),
            inplace=self.inplace,
        )
        call = Call(input, settings)
        if weight is not None:
            call.weight = (weight,)
        if bias is not None:
            call.bias = (bias,)
        if learning:
            settings.process_group = self._group_to_sync_with()
            if tracks and self.track_running_stats:
                call.update = Update(self.momentum, () if counter is None else (counter,))
                if widen_statistics(self):
                    mean, cov = self.running_mean, self.running_cov
        if mean is not None and cov is not None:
            call.running_mean, call.running_cov = (mean,), (cov,)
        return call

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
        options = (name for name in defaults if name not in ("activation", "bias"))
        changed = [name for name in options if getattr(self, name) != defaults[name]]
        settings = [f"{name}={getattr(self, name)!r}" for name in (*always, *changed)]
        if self.affine and self.bias is None:
            settings.append("bias=False")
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
