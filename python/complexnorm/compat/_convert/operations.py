"""The operations that a forward may use, and what has to hold for each use.

Together they make a smooth function that means the same at every free size. Two such functions
that agree at a few generic points agree everywhere.
"""

import functools
import inspect
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def _names(text: str) -> set[str]:
    return set(text.split())


# These may be given any number, even one that is computed from sizes, counts or live settings.
ARITHMETIC = _names("""
    add sub mul div truediv true_divide neg pow square sqrt rsqrt reciprocal lerp addcmul addcdiv
    add_ sub_ mul_ div_ lerp_ tensor batch_norm layer_norm group_norm instance_norm
""")
# These may be given free sizes.
SHAPING = _names("view reshape unflatten expand tile repeat zeros ones full")
CREATORS = _names("eye zeros ones full tensor")
CASTS = _names("to type type_as float")
# These are not smooth at 0, so a forward that uses one is also compared on zeros.
POLAR = _names("abs sgn angle norm vector_norm")
_OTHERS = _names("""
    mean sum var std var_mean matmul bmm mm einsum det sin cos exp polar
    real imag conj complex view_as_real view_as_complex clone copy_ detach data contiguous
    view_as reshape_as expand_as flatten unsqueeze transpose permute movedim t T mT
    stack diag_embed zeros_like ones_like
""")
# These must not cut or join a free axis. The number is the position of their argument `dim`.
_CUTS = {
    **dict.fromkeys(("chunk", "split", "tensor_split"), 2),
    **dict.fromkeys(("unbind", "select", "narrow", "cat", "squeeze"), 1),
}
CUTS = {*_CUTS, "index", "diagonal"}

# These are in pieces, or flat to all digits far from 0. Probes must reach every piece.
_BENT_AT_ZERO = _names("relu leaky_relu elu celu selu")
_CLAMPS = _names("clamp clamp_min")
_SATURATING = _names("tanh sigmoid gelu silu mish softplus")
ACTIVATIONS = _BENT_AT_ZERO | _CLAMPS | _SATURATING

ALLOWED = ARITHMETIC | SHAPING | CREATORS | CASTS | POLAR | _OTHERS | CUTS | ACTIVATIONS


@functools.cache
def functions() -> dict[int, str]:
    """Name torch's operations by their ids, allowed or not. Other functions are looked into."""
    found = {id(math.sqrt): "sqrt", id(np.sqrt): "sqrt"}
    for home in (torch, F, torch.linalg, torch.fft, torch.special):
        for name, value in vars(home).items():
            scope = getattr(value, "__globals__", {}) if inspect.isfunction(value) else {}
            is_torchs = scope.get("__name__", "").startswith("torch.")  # and not a patch
            is_known = name in ALLOWED or (home is F and name != "normalize")
            if inspect.isbuiltin(value) or (is_torchs and is_known):
                found[id(value)] = name
    return found


def sizes_cut_by(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterable[int]:
    """Give the sizes of the axes along which one of CUTS cuts, joins or squeezes."""
    if name == "index":
        return _sizes_indexed(args[0].shape, args[1])
    shapes = [x.shape for x in args[0]] if name == "cat" else [args[0].shape]
    axes: Iterable[int]
    if name == "diagonal":
        axes = range(len(shapes[0])) if args[1:] else (kwargs.get("dim1", 0), kwargs.get("dim2", 1))
    else:
        default = range(len(shapes[0])) if name == "squeeze" else 0
        given = (*args[_CUTS[name] :], kwargs.get("dim", kwargs.get("axis", default)))[0]
        axes = [given] if isinstance(given, int) else given
    return [shape[axis] for shape in shapes for axis in axes]


def _sizes_indexed(shape: torch.Size, index: Any) -> Iterable[int]:
    items = [item for item in (index if type(index) is tuple else (index,)) if item is not None]
    if not all(type(item) in (int, slice, type(...)) for item in items):
        raise TypeError("it indexes by a tensor or a list")
    if ... in items:
        at = items.index(...)
        items[at : at + 1] = [slice(None)] * (len(shape) - len(items) + 1)
    return [size for size, item in zip(shape, items, strict=False) if item != slice(None)]


def pieces_reached(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], floor: float
) -> list[bool]:
    """Say for each piece of an operation whether a value lies in it. A smooth one has no pieces.

    A clamp from below up to `floor` counts as smooth: the rule deliberately does without it.
    """
    x = args[0] if args else kwargs.get("input")
    if not isinstance(x, Tensor):
        return []
    pieces = []
    if name in _SATURATING or name == "exp":
        pieces = [x.abs() < 4]
    elif name in _BENT_AT_ZERO or (name in ("abs", "sgn", "angle") and not x.is_complex()):
        pieces = [x < 0, x > 0]
    elif name in _CLAMPS:
        low, high, *_ = (*args[1:], None, None)
        low, high = kwargs.get("min", low), kwargs.get("max", high)
        if not (high is None and isinstance(low, float) and 0 < low <= floor):
            pieces = [x < low] if low is not None else []
            pieces += [x > high] if high is not None else []
            pieces.append(~torch.stack(pieces).any(0))
    return [bool(piece.any()) for piece in pieces]
