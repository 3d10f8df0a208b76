"""Drop-in replacements for other libraries' complex norms."""

from ._drop_ins.building import drop_in, names

__all__ = ["drop_in", "names"]
