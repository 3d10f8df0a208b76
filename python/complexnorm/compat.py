"""Drop-in replacements for other libraries' complex batch norms."""

from ._drop_ins import children as _children
from ._drop_ins import layer as _layer
from ._drop_ins import split as _split
from ._drop_ins.building import drop_in, names

__all__ = ["drop_in", "names"]

# Pickles find the classes under these names, wherever they move. Keep every name for good.
_PICKLED: dict[str, type] = {
    "_DropIn": _layer.DropIn,
    "_ConvertedBatchNorm": _layer.ConvertedBatchNorm,
    "_SplitDropIn": _split.SplitDropIn,
    "_Part": _children.ChildBatchNorm,
    "_ChildBatchNorm1d": _children.ChildBatchNorm1d,
    "_ChildBatchNorm2d": _children.ChildBatchNorm2d,
    "_ChildBatchNorm3d": _children.ChildBatchNorm3d,
}
globals().update(_PICKLED)
for _name, _class in _PICKLED.items():
    _class.__module__, _class.__qualname__ = __name__, _name
