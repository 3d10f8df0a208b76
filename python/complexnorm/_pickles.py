"""All that serves pickles: the names by which they find our code, and the upgrade of old ones.

A pickle of any release must open in every later one, so every name here stays for good. So do the
names of the files in `_layers` that define the public classes.
"""

import sys
from types import ModuleType
from typing import Any

from torch import nn

from ._backends.reference import inference
from ._core.collectives import GroupHandle
from ._layers.batch_norm import ComplexBatchNorm
from ._layers.native import NativeNorm
from ._tools import folding, inference_layers, sync
from .compat._convert import converted
from .compat._drop_ins import layers, two_norms


class ConvertedBatchNorm(layers.WhiteningDropIn):
    """What `convert` once put in a layer's place. Recipes find it by "BatchNorm" in its name."""


class Dropped:
    """Stands for a record that is no longer needed, of a fusion or of a rule's comparison."""

    def __init__(self, *arguments: object) -> None:
        pass


def new_plain(kind: type) -> Any:
    """Make a module of its own class, where a pickle asks for a subclass that no longer exists."""
    return object.__new__(kind)


# New pickles hold these names.
_CURRENT: dict[str, Any] = {
    "_collectives.GroupHandle": GroupHandle,
    "_folding.FoldedConv": folding.FoldedConv,
    "_sync_conversion.AnyRankBatchNorm": two_norms.AnyRankBatchNorm,
    "compat._DropIn": layers.WhiteningDropIn,
    "compat._GroupNormDropIn": layers.DropIn,
    "compat._ConvertedBatchNorm": ConvertedBatchNorm,
    "compat._SplitDropIn": two_norms.SplitDropIn,
    "compat._Part": two_norms.ChildBatchNorm,
    "compat._ChildBatchNorm1d": two_norms.ChildBatchNorm1d,
    "compat._ChildBatchNorm2d": two_norms.ChildBatchNorm2d,
    "compat._ChildBatchNorm3d": two_norms.ChildBatchNorm3d,
    "compat._InferenceNorm": inference_layers.InferenceNorm,
    "compat._InferenceArithmetic": inference_layers.Arithmetic,
    "compat._InferenceWhitening": inference.Whitening,
    "compat._InferencePerSampleWhitening": inference.PerSampleWhitening,
    "compat._InferenceBatchNorm": inference_layers.RealNorm,
    "compat._InferenceModReLU": inference_layers.PlainModReLU,
    "compat._new_converted": converted.new_converted,
    "compat._open_conversion": converted.open_conversion,
}
# Only old pickles hold these.
_FORMER: dict[str, Any] = {
    "compat._LayerNormDropIn": layers.DropIn,
    "compat._TwoNormsDropIn": two_norms.SplitDropIn,
    "compat._Fusion": Dropped,
    "compat._WeakModule": Dropped,
    "compat._InvertibilityTests": Dropped,
    "compat._new_fused_activation": new_plain,
    "compat._new_ruled": new_plain,
    "compat._load_proof": lambda *proof: None,
}


def _set_state(module: Any, state: dict[str, Any]) -> None:
    """Take the attributes of one of our modules, as any release has written them."""
    nn.Module.__setstate__(module, state)
    own = vars(module)
    for name in ("_fusion", "_recomputes", "_converted"):
        own.pop(name, None)
    if isinstance(module, ComplexBatchNorm):
        module._widen_covariance()
    if isinstance(module, layers.DropIn):
        if not hasattr(module, "activation"):  # a default on the class would hide a child module
            own["activation"] = None
        if isinstance(own.get("_renamed"), list):
            own["_renamed"] = tuple(names for _, names in own["_renamed"])
        if "_parts" in own:
            holder = [name for name in [own.pop("_holder", None)] if name]
            own["_paths"] = tuple((*holder, name) for name in own.pop("_parts"))
        module._norm = module._describe()
    if isinstance(module, two_norms.SplitDropIn) and "_sync" in own:
        sync.set_sync(module, own.pop("_sync"))
    if isinstance(module, inference_layers.Arithmetic) and not hasattr(module, "mod_relu"):
        module.mod_relu = None
    if isinstance(module, inference.Whitening) and "whiten" in own:
        own["statistic"] = "whiten" if own.pop("whiten") else "split"


for _path, _object in {**_CURRENT, **_FORMER}.items():
    _home, _name = f"complexnorm.{_path}".rsplit(".", 1)
    setattr(sys.modules.setdefault(_home, ModuleType(_home)), _name, _object)
    if _path in _CURRENT:
        _object.__module__, _object.__qualname__ = _home, _name

for _kind in (NativeNorm, layers.DropIn, inference_layers.Arithmetic, inference.Whitening):
    _kind.__setstate__ = _set_state  # type: ignore[method-assign]
