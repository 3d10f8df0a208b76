"""Complex batch normalisation for PyTorch, on fused CPU and CUDA kernels."""

from . import _collectives, _sync_conversion, compat, ops, scratch  # noqa: F401
from ._convert.conversion import convert
from ._kernels import loader as _loader
from ._kernels.info import build_info
from ._layers.base import ComplexNorm
from ._layers.batch_norm import (
    ComplexBatchNorm,
    ComplexBatchNorm1d,
    ComplexBatchNorm2d,
    ComplexBatchNorm3d,
    SyncComplexBatchNorm,
)
from ._routes import registration as _registration
from ._tools.inference import for_inference
from ._tools.sync import convert_sync_batchnorm, revert_sync_batchnorm
from ._tools.update_bn import update_bn

__all__ = [
    "ComplexBatchNorm",
    "ComplexBatchNorm1d",
    "ComplexBatchNorm2d",
    "ComplexBatchNorm3d",
    "ComplexNorm",
    "SyncComplexBatchNorm",
    "build_info",
    "compat",
    "convert",
    "convert_sync_batchnorm",
    "for_inference",
    "ops",
    "revert_sync_batchnorm",
    "scratch",
    "update_bn",
]

# Saved programs that embed the ops can then be loaded after a bare import.
_registration.register()
_loader.load_installed()
