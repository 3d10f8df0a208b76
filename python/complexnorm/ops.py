"""The functional interface."""

from ._functional import complex_batch_norm

__all__ = ["complex_batch_norm"]
