"""Keeps a native layer from misreading another library's checkpoint."""

from collections.abc import Collection, Mapping

from torch import Tensor

from ..._core.call import Kind
from .formats import NATIVE_FORMAT
from .libraries import Library, libraries_of


def foreign_checkpoint_error(
    state: Mapping[str, Tensor],
    own: Mapping[str, Tensor | None],
    kinds: Collection[Kind],
    prefix: str,
    version: int | None,
) -> str | None:
    """What to say if `state` is from another library's layer of these kinds, and ours has `own`."""
    shapes = {name: tensor.shape for name, tensor in own.items() if tensor is not None}
    has_our_shapes = NATIVE_FORMAT.channels(state) is not None or all(
        shapes.get(name) == tensor.shape for name, tensor in state.items()
    )
    # Where the shapes could be ours, only the version tells: theirs is torch's default of 1.
    if has_our_shapes and version != 1:
        return None
    names = [name for name, library in libraries_of(*kinds).items() if _wrote(library, state)]
    if not names:
        return None
    layers = " or ".join(f"complexnorm.compat.drop_in({name!r}, ...)" for name in names)
    layer = prefix.rstrip(".") or "this layer"
    advice = (
        f"comes from another library's complex norm, and means something else in "
        f"complexnorm's own. Load it into {layers}, or into the original model, before or after "
        "complexnorm.convert(model)."
    )
    if not has_our_shapes:
        return f"The state of {layer} {advice}"
    return (
        f"The state of {layer} has version 1. If it is from a traced or scripted module of ours, "
        f"which loses the version, load dict(state_dict) instead. Otherwise it {advice}"
    )


def _wrote(library: Library, state: Mapping[str, Tensor]) -> bool:
    if library.children:
        return {key.partition(".")[0] for key in state} == set(library.children)
    return library.state.channels(state) is not None
