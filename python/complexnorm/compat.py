"""Drop-in replacements for other libraries' complex norms."""

from typing import Any as _Any

from . import _fused_pickles
from ._drop_ins import children as _children
from ._drop_ins import layer as _layer
from ._drop_ins import per_sample as _per_sample
from ._drop_ins import two_norms as _two_norms
from ._drop_ins.building import drop_in, names
from ._reference import inference as _whitening
from ._rules import ruled as _ruled
from ._tools import inference_layers as _inference

__all__ = ["drop_in", "names"]

# Pickles find these under these names, wherever they move. Keep every name for good.
_PICKLED: dict[str, _Any] = {
    "_DropIn": _layer.DropIn,
    "_ConvertedBatchNorm": _layer.ConvertedBatchNorm,
    "_SplitDropIn": _two_norms.SplitDropIn,
    "_GroupNormDropIn": _per_sample.GroupNormDropIn,
    "_LayerNormDropIn": _per_sample.LayerNormDropIn,
    "_TwoNormsDropIn": _two_norms.TwoNormsDropIn,
    "_Part": _children.ChildBatchNorm,
    "_ChildBatchNorm1d": _children.ChildBatchNorm1d,
    "_ChildBatchNorm2d": _children.ChildBatchNorm2d,
    "_ChildBatchNorm3d": _children.ChildBatchNorm3d,
    "_InferenceNorm": _inference.InferenceNorm,
    "_InferenceArithmetic": _inference.Arithmetic,
    "_InferenceWhitening": _whitening.Whitening,
    "_InferencePerSampleWhitening": _whitening.PerSampleWhitening,
    "_InferenceBatchNorm": _inference.RealNorm,
    "_InferenceModReLU": _inference.PlainModReLU,
    "_new_ruled": _ruled.new_ruled,
    "_load_proof": _ruled.load_proof,
}
globals().update(_PICKLED)
for _name, _object in _PICKLED.items():
    _object.__module__, _object.__qualname__ = __name__, _name

# Old pickles hold these names too, and new ones never do.
_Fusion = _WeakModule = _InvertibilityTests = _fused_pickles.Dropped
_new_fused_activation = _fused_pickles.new_activation
