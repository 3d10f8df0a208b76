"""The temporary memory that the kernels use during a call."""

from ._kernels.scratch import reset_peak, set_limit, stats

__all__ = ["reset_peak", "set_limit", "stats"]
