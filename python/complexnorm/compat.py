"""Drop-in replacements for other libraries' complex batch norms."""

from ._drop_ins.building import drop_in, names
from ._drop_ins.layer import DropIn as _DropIn
from ._drop_ins.split import Part as _Part
from ._drop_ins.split import SplitDropIn as _SplitDropIn

__all__ = ["drop_in", "names"]

# Pickles then name this module, and outlive any move of the classes. Keep these names.
for _class in (_DropIn, _Part, _SplitDropIn):
    _class.__module__, _class.__qualname__ = __name__, f"_{_class.__name__}"
