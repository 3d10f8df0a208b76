"""The functional interface."""

from ._routes.functional import (
    complex_batch_norm,
    complex_group_norm,
    complex_layer_norm,
    complex_rms_norm,
)
from ._routes.mod_relu import mod_relu

__all__ = [
    "complex_batch_norm",
    "complex_group_norm",
    "complex_layer_norm",
    "complex_rms_norm",
    "mod_relu",
]
