"""Complex batch normalisation for PyTorch, on fused CPU and CUDA kernels."""

from . import _native, compat, ops, scratch
from ._compat.conversion import convert
from ._info import build_info
from ._modules import (
    ComplexBatchNorm,
    ComplexBatchNorm1d,
    ComplexBatchNorm2d,
    ComplexBatchNorm3d,
    SyncComplexBatchNorm,
)
from ._sync_conversion import convert_sync_batchnorm, revert_sync_batchnorm
from ._update_bn import update_bn

__all__ = [
    "ComplexBatchNorm",
    "ComplexBatchNorm1d",
    "ComplexBatchNorm2d",
    "ComplexBatchNorm3d",
    "SyncComplexBatchNorm",
    "build_info",
    "compat",
    "convert",
    "convert_sync_batchnorm",
    "ops",
    "revert_sync_batchnorm",
    "scratch",
    "update_bn",
]

# Saved programs that embed the ops can then be loaded after a bare import.
_native.load_installed()
