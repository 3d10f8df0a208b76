"""Guesses from a module's names and state what it may be. A wrong guess costs only time."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..._core.call import COMPLEX_OR_PAIR, HALVES, LAST
from .._drop_ins.formats import PARAMETERS, Names, StateFormat
from .._drop_ins.libraries import LIBRARIES, Library
from .._drop_ins.library_norm import LibraryNorm, Path, member_at
from .._drop_ins.styles import STYLES, Style
from .._drop_ins.two_norms import kind_of_real, split_norm
from .calls import Call, Signature
from .rules import tensors_of

_NORM = re.compile(r"(?i:norm(?!al(?!i)))|(?<![A-Z]{2})[BGIL]N(?![A-Za-z])")
_COMPLEX = re.compile(r"(?i:complex|cplx|cvnn|radial)|\.(c|C|CV)(?=[A-Z][a-z]|BN|LN|RMS)")
_IMAGINARY = re.compile(r"(?i)(^|_)(i|im|imag|imaginary)($|_)")
_REAL = re.compile(r"(?i)(^|_)(r|re|real)($|_)")
_ANY_SPLIT = LIBRARIES["asteroid"]  # the rows of split layers differ only in names


def is_small(module: nn.Module) -> bool:
    """Tell whether it could be one norm or activation, as opposed to a block of layers."""
    inner = list(module.modules())[1:]
    is_torchs = (type(m).__module__.startswith("torch.") and not kind_of_real(m) for m in inner)
    has_layers = any(
        of_torch and m._parameters for m, of_torch in zip(inner, is_torchs, strict=True)
    )
    has_kernel = any(
        t.numel() > 4 * max(t.shape, default=1) for t in module.parameters() if t.ndim > 3
    )
    return len(inner) <= 3 and not (has_layers or has_kernel)


def looks_like_complex_norm(module: nn.Module) -> bool:
    title, state = f"{type(module).__module__}.{type(module).__name__}", _own_state(module)
    if parts := _real_norms(module):
        if _are_named_for_parts(parts):
            return True
    elif state and any(library_norms(module)):
        return True
    if all(any(name.endswith(entry) for name in state) for entry in ("rr", "ri", "ii")):
        return True
    has_parts = any(t.is_complex() or _IMAGINARY.search(name) for name, t in state.items())
    is_named = _NORM.search(type(module).__name__) is not None
    return is_named and is_small(module) and (has_parts or _COMPLEX.search(title) is not None)


def library_norms(module: nn.Module) -> Iterator[tuple[str, LibraryNorm]]:
    """Propose rows of the table, with their names. Pasted copies often take another call style."""
    if parts := _real_norms(module):
        first = member_at(module, parts[0])
        kind: Any = kind_of_real(first)
        names = _present(_ANY_SPLIT.state.names, _own_state(first))
        # Two outputs of norms with other names may be two streams, each with its own backward.
        styles = [
            style for style in STYLES.values() if _are_named_for_parts(parts) or not style.box
        ]
        for order in (parts, parts[::-1]):
            for style in styles:
                norm = split_norm(_ANY_SPLIT, kind, style, order, first)
                yield "two real norms", dataclasses.replace(norm, names=names)
        return
    package = type(module).__module__.partition(".")[0].lower()
    seen = []
    for name, library in sorted(LIBRARIES.items(), key=lambda row: not row[0].startswith(package)):
        formula = library.state, library.conventions, library.counts, library.kind
        if not library.children and formula not in seen:
            seen.append(formula)
            for norm in _norms_of(module, library):
                yield name, norm


def _real_norms(module: nn.Module) -> tuple[Path, ...]:
    """Find two real norms of one kind, if the module has no further layers of its own."""
    norms = {
        tuple(path.split(".")): kind
        for path, member in module.named_modules(remove_duplicate=False)
        if path and (kind := kind_of_real(member))
    }
    holders = {
        type(member_at(module, path[:depth])) for path in norms for depth in range(1, len(path))
    }
    is_direct = holders <= {nn.ModuleList, nn.ModuleDict}
    return (
        tuple(norms)
        if len(norms) == 2 and len(set(norms.values())) == 1 and is_direct and is_small(module)
        else ()
    )


def _are_named_for_parts(parts: tuple[Path, ...]) -> bool:
    return all(any(word.search(path[-1]) for path in parts) for word in (_REAL, _IMAGINARY))


def _own_state(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for (path, name), tensor in tensors_of(module).items() if not path}


def _present(names: Names, state: dict[str, Tensor]) -> Names:
    return tuple(each if all(name in state for name in each) else () for each in names)


def _norms_of(module: nn.Module, library: Library) -> Iterator[LibraryNorm]:
    settings, state, fields = vars(module), _own_state(module), library.state.fields
    renamed = _renamed_buffers(module, library.state)
    declared = {*settings, *module._parameters, *module._buffers, *renamed}
    if not any(
        role in fields and declared.issuperset(fields[role].names) for role in ("weight", "cov")
    ):
        return
    if library.kind == "batch" and "momentum" not in settings:
        return
    row = settings.get("normalized_shape") if library.kind in ("layer", "rms") else None
    row = tuple(row) if isinstance(row, list | tuple) else ()
    known = [
        name
        for field in fields.values()
        for name in field.names
        if renamed.get(name, name) in state
    ]
    tensors = {name: state[renamed.get(name, name)] for name in known}
    if row:
        tensors = {name: t.flatten(-min(len(row), t.ndim)) for name, t in tensors.items()}
    counts = ("num_complex_features", "num_features", "num_channels")
    channels = next(filter(None, map(settings.get, counts)), None)
    if any(tensor.ndim for tensor in tensors.values()):
        channels = library.state.channels(tensors)
        if channels is None:
            return
    groups = settings.get("num_groups") if library.kind == "group" else None
    if not (row or isinstance(channels, int)) or (library.kind == "group" and groups is None):
        return

    names = tuple(tuple(renamed.get(name, name) for name in each) for each in library.state.names)
    switches = {name: bool(settings.get(name, True)) for name in library.options}
    styles = sorted(STYLES, key=lambda name: name != library.call_style)
    for dim in (1, -1, 2) if library.kind not in ("layer", "rms") else (-1,):
        for style in map(STYLES.__getitem__, styles):
            yield LibraryNorm(
                library,
                library.kind,
                style,
                _present(names, state),
                shape=row or (channels,),
                dim=dim,
                groups=groups,
                centre=switches.get("center", True),
                scale=switches.get("scale", True),
                eps_name="variance_epsilon" if "variance_epsilon" in settings else "eps",
            )


def _renamed_buffers(module: nn.Module, state_format: StateFormat) -> dict[str, str]:
    """Pair the format's missing buffers with the module's further ones, in their order."""
    fields = [field for role, field in state_format.fields.items() if role not in PARAMETERS]
    ndims = {name: len(field.shape(1)) for field in fields for name in field.names}
    further = {
        name: t.ndim for name, t in module._buffers.items() if t is not None and name not in ndims
    }
    renamed: dict[str, str] = {}
    for name, ndim in ndims.items():
        alike = [
            other for other in further if further[other] == ndim and other not in renamed.values()
        ]
        if alike and name not in module._buffers:
            renamed[name] = alike[0]
    return renamed


def calls_of(norm: LibraryNorm, ndim: int) -> Iterator[Call]:
    """Give the calls in the norm's style whose complex shape has so many axes."""
    style: Style = norm.style
    first = ndim - len(norm.shape) if norm.kind in ("layer", "rms") else norm.dim % max(ndim, 1)
    if first < 1 or norm.dim >= ndim or style.is_halved or (style.axis or 0) > ndim:
        return
    sizes: list[int | None] = [None] * ndim
    sizes[first : first + len(norm.shape)] = norm.shape
    if style.layout == HALVES:
        sizes[first] = 2 * norm.shape[0]
    if style.layout == LAST:
        sizes.insert(ndim if style.axis is None else style.axis, 2)
    is_complex = style.layout == COMPLEX_OR_PAIR and not style.box
    for box in ("list", "tuple") if style.box in ("list", "tuple") else (style.box,):
        yield Call(Signature(box, len(sizes), is_complex), tuple(sizes))
