"""Drop-in replacements for other libraries' complex batch norms."""

from ._compat.building import drop_in, names
from ._compat.layer import DropIn as _DropIn
from ._compat.split import Part as _Part
from ._compat.split import SplitDropIn as _SplitDropIn

__all__ = ["drop_in", "names"]

# Pickles then name this module, and outlive any move of the classes. Keep these names.
for _class in (_DropIn, _Part, _SplitDropIn):
    _class.__module__, _class.__qualname__ = __name__, f"_{_class.__name__}"
