"""The functional interface."""

from ._routes.functional import complex_batch_norm

__all__ = ["complex_batch_norm"]
