"""The functional interface."""

from ._routes.functional import (
    complex_batch_norm,
    complex_group_norm,
    complex_layer_norm,
    complex_rms_norm,
)

__all__ = ["complex_batch_norm", "complex_group_norm", "complex_layer_norm", "complex_rms_norm"]
