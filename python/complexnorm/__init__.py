"""Complex batch, group, instance, layer and RMS norm for PyTorch, on CPU and CUDA kernels."""

from . import (
    _pickles,  # noqa: F401
    compat,
    ops,
    scratch,
)
from ._backends import loader as _loader
from ._backends.loader import build_info
from ._layers.base import ComplexNorm
from ._layers.batch_norm import (
    ComplexBatchNorm,
    ComplexBatchNorm1d,
    ComplexBatchNorm2d,
    ComplexBatchNorm3d,
    SyncComplexBatchNorm,
)
from ._layers.convolution import (
    ComplexConv1d,
    ComplexConv2d,
    ComplexConv3d,
    ComplexConvTranspose1d,
    ComplexConvTranspose2d,
    ComplexConvTranspose3d,
)
from ._layers.group_norm import (
    ComplexGroupNorm,
    ComplexInstanceNorm,
    ComplexInstanceNorm1d,
    ComplexInstanceNorm2d,
    ComplexInstanceNorm3d,
)
from ._layers.layer_norm import ComplexLayerNorm, ComplexRMSNorm
from ._layers.mod_relu import ModReLU
from ._tools.folding import fuse_conv_bn_eval
from ._tools.inference import for_inference
from ._tools.sync import convert_sync_batchnorm, revert_sync_batchnorm
from ._tools.update_bn import update_bn
from .compat._convert.conversion import convert

__version__ = _loader.VERSION
__all__ = [
    "ComplexBatchNorm",
    "ComplexBatchNorm1d",
    "ComplexBatchNorm2d",
    "ComplexBatchNorm3d",
    "ComplexConv1d",
    "ComplexConv2d",
    "ComplexConv3d",
    "ComplexConvTranspose1d",
    "ComplexConvTranspose2d",
    "ComplexConvTranspose3d",
    "ComplexGroupNorm",
    "ComplexInstanceNorm",
    "ComplexInstanceNorm1d",
    "ComplexInstanceNorm2d",
    "ComplexInstanceNorm3d",
    "ComplexLayerNorm",
    "ComplexNorm",
    "ComplexRMSNorm",
    "ModReLU",
    "SyncComplexBatchNorm",
    "build_info",
    "compat",
    "convert",
    "convert_sync_batchnorm",
    "for_inference",
    "fuse_conv_bn_eval",
    "ops",
    "revert_sync_batchnorm",
    "scratch",
    "update_bn",
]

# Saved programs that embed the ops can then be loaded after a bare import.
_loader.load_installed()
