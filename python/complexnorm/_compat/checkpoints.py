"""Keeps a native layer from misreading another library's checkpoint."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .libraries import LIBRARIES, Library
from .storage import COUNTER, Field, StateFormat

_NATIVE = StateFormat(
    {
        "weight": Field("weight", lambda c: (c, 2, 2)),
        "bias": Field("bias", lambda c: (c, 2)),
        "mean": Field("running_mean", lambda c: (c, 2)),
        "cov": Field("running_cov", lambda c: (c, 2, 2)),
        "counter": Field(COUNTER, lambda c: ()),
    }
)


def foreign_checkpoint_error(
    state_dict: Mapping[str, Any], prefix: str, version: int | None
) -> str | None:
    """What to tell someone who loads this into a native layer, if another library wrote it."""
    state = {
        key.removeprefix(prefix): value
        for key, value in state_dict.items()
        if key.startswith(prefix) and isinstance(value, Tensor)
    }
    # Where the shapes could be ours, only the version tells: theirs is torch's default of 1.
    if version != 1 and _NATIVE.channels(state) is not None:
        return None
    names = [name for name, library in LIBRARIES.items() if _wrote(library, state)]
    if not names:
        return None
    layers = " or ".join(f"complexnorm.compat.drop_in({name!r}, ...)" for name in names)
    return (
        f"The state of {prefix.rstrip('.') or 'this layer'} comes from another library's complex "
        f"batch norm, and means something else in complexnorm's own. Load it into {layers}, or "
        "into the original model, before or after complexnorm.convert(model)."
    )


def _wrote(library: Library, state: Mapping[str, Tensor]) -> bool:
    if library.parts:
        return {key.partition(".")[0] for key in state} == set(library.parts)
    return library.state.channels(state) is not None
