"""The native batch norms."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.types import Device

from .._backends.reference.algebra import has_float64
from .._core.call import Form, Spec, State, present, statistic_for
from .._core.checks import check_can_freeze, check_count, check_layout, check_momentum
from .._core.collectives import GroupHandle
from .._core.forms import Input
from .activation import Activation, activation_of, normalize_and_activate
from .base import (
    Cast,
    assign,
    check_dtype,
    identity,
    statistics_dtype,
    widen_statistics,
)
from .native import NativeNorm
from .running import PoolsOverBatch, batch_norm_spec, mend_loaded_statistics


class ComplexBatchNorm(PoolsOverBatch, NativeNorm):
    """Whitens each complex channel, then applies a learned 2x2 weight, a bias and an activation.

    With the mean and the 2x2 covariance V of a channel's values, as columns (re, im)::

        output = activation(weight (V + eps I)^(-1/2) (input - mean) + bias)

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
        activation: An elementwise module for each part, or a ``ModReLU``. ``nn.ReLU``,
            ``nn.LeakyReLU`` and ``nn.PReLU`` are fused.
        inplace: Overwrite the input, and let backward work from the output.
        use_global_stats: Use the running statistics, and never update them, in training mode too.
        bias: If False, ``affine`` learns only the weight.
        circular: Divide each channel by one real number, and learn a real gain. That keeps the
            phase, whatever ``whiten`` is.

    Example:
        >>> norm = cn.ComplexBatchNorm(4, activation=torch.nn.LeakyReLU())
        >>> norm(torch.randn(8, 4, 100, dtype=torch.complex64)).shape
        torch.Size([8, 4, 100])
    """

    _replaces = ("batch",)
    # The numbers of axes that a complex input may have. Pickles hold this name.
    _ranks: tuple[int, ...] | None = None
    circular = False  # for pickles from before the option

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
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        whiten: bool = True,
        layout: str | None = None,
        channel_dim: int = 1,
        activation: Activation | None = None,
        inplace: bool = False,
        use_global_stats: bool = False,
        bias: bool = True,
        circular: bool = False,
    ) -> None:
        super().__init__()
        self.num_features = check_count("num_features", num_features)
        if momentum is not None:
            check_momentum(momentum)
        check_can_freeze(track_running_stats or not use_global_stats)
        self.momentum = momentum
        self.track_running_stats = track_running_stats
        self.inplace = inplace
        self.use_global_stats = use_global_stats
        self._set_up_channels(
            eps=eps,
            affine=affine,
            bias=bias,
            whiten=whiten,
            circular=circular,
            layout=layout,
            channel_dim=channel_dim,
            activation=activation,
            device=device,
            dtype=dtype,
        )
        self._create_buffers(device, check_dtype(dtype))
        self.reset_parameters()

    def _create_buffers(self, device: Device, dtype: torch.dtype) -> None:
        c = self.num_features
        mean = torch.empty((c, 2), device=device, dtype=statistics_dtype(dtype))
        buffers = {
            "running_mean": mean,
            "running_cov": mean.new_empty((c, 2, 2), dtype=_covariance_dtype(mean.device)),
            "num_batches_tracked": mean.new_empty((), dtype=torch.int64),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor if self.track_running_stats else None)

    def reset_running_stats(self) -> None:
        """Return to the statistics of ``torch.randn(dtype=complex)``."""
        assign(self.running_mean, 0)
        assign(self.running_cov, 0.5 * identity())
        assign(self.num_batches_tracked, 0)

    def reset_parameters(self) -> None:
        """Return to a new layer's statistics, weight and bias."""
        self.reset_running_stats()
        super().reset_parameters()

    def _compute(self, input: Input) -> Input:
        self._check_new_weight()
        form = Form(check_layout(self.layout), self.channel_dim, self.num_features, self._ranks)
        spec, state = self._describe()
        return normalize_and_activate(input, form, spec, state, activation_of(self))

    def _describe(self) -> tuple[Spec, State]:
        frozen = self.use_global_stats
        if self.training and not frozen and widen_statistics(self):
            self._widen_covariance()
        try:
            p, b = self._parameters, self._buffers
            weight, bias, mean, cov = p["weight"], p["bias"], b["running_mean"], b["running_cov"]
            counter = b["num_batches_tracked"]
        except KeyError:  # one is parametrised, say, which leaves the ten times slower getattr
            weight, bias, mean, cov = self.weight, self.bias, self.running_mean, self.running_cov
            counter = self.num_batches_tracked
        state = State(present(weight), present(bias), present(mean), present(cov), present(counter))
        statistic = statistic_for(self.whiten, self.circular)
        return batch_norm_spec(self, state, statistic, frozen, self.inplace, self._sync), state

    def _channels(self) -> int:
        return self.num_features

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        mend_loaded_statistics(self)
        self._widen_covariance()

    def _widen_covariance(self) -> None:
        """Undo what a checkpoint or a pickle in float32 has assigned."""
        if (cov := self._buffers.get("running_cov")) is not None:
            with torch.inference_mode(False):  # or it could never be loaded into again
                self._buffers["running_cov"] = cov.to(_covariance_dtype(cov.device))

    def _apply(self, fn: Cast, recurse: bool = True) -> Any:
        """Let `running_cov` follow the device, and not the dtype."""
        cov = self._buffers.get("running_cov")

        def cast(old: Tensor) -> Tensor:
            if old is not cov:
                return fn(old)
            device = fn(old.new_empty(0, dtype=torch.float32)).device
            old = old.to(_covariance_dtype(device))
            new = fn(old)
            return new if new.dtype == old.dtype else old.to(device)

        return super()._apply(cast, recurse)

    def extra_repr(self) -> str:
        return self._repr_of(
            str(self.num_features),
            ("eps", "momentum", "affine", "track_running_stats"),
            whiten=True,
            circular=False,
            layout=None,
            channel_dim=1,
            inplace=False,
            use_global_stats=False,
        )


class ComplexBatchNorm1d(ComplexBatchNorm):
    """:class:`ComplexBatchNorm` for complex shapes ``(N, C)`` and ``(N, C, L)``.

    Example:
        >>> cn.ComplexBatchNorm1d(4)(torch.randn(2, 4, 5, dtype=torch.complex64)).shape
        torch.Size([2, 4, 5])
    """

    _ranks = (2, 3)


class ComplexBatchNorm2d(ComplexBatchNorm):
    """:class:`ComplexBatchNorm` for the complex shape ``(N, C, H, W)``.

    Example:
        >>> cn.ComplexBatchNorm2d(4)(torch.randn(2, 4, 5, 5, dtype=torch.complex64)).shape
        torch.Size([2, 4, 5, 5])
    """

    _ranks = (4,)


class ComplexBatchNorm3d(ComplexBatchNorm):
    """:class:`ComplexBatchNorm` for the complex shape ``(N, C, D, H, W)``.

    Example:
        >>> cn.ComplexBatchNorm3d(4)(torch.randn(2, 4, 5, 5, 5, dtype=torch.complex64)).shape
        torch.Size([2, 4, 5, 5, 5])
    """

    _ranks = (5,)


class SyncComplexBatchNorm(ComplexBatchNorm):
    """:class:`ComplexBatchNorm` with batch statistics pooled over a process group.

    It takes the same arguments, and ``process_group``, where None is the default group. It
    communicates only while it trains, and without torch.distributed it is the ordinary layer.

    Example:
        >>> cn.SyncComplexBatchNorm(4)(torch.randn(8, 4, dtype=torch.complex64)).shape
        torch.Size([8, 4])
    """

    # Not *args: nn.utils.skip_init looks for `device` in the signature.
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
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


def _covariance_dtype(device: torch.device) -> torch.dtype:
    """float32 would lose the narrow direction of data that has nearly one phase."""
    return torch.float64 if has_float64(device) else torch.float32


UNSYNCHRONISED_LAYERS = (
    ComplexBatchNorm,
    ComplexBatchNorm1d,
    ComplexBatchNorm2d,
    ComplexBatchNorm3d,
)
