"""Lists which of our norms a foreign module might be, by its state and by how it is called."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.call import COMPLEX_OR_PAIR, HALVES, LAST
from ..._core.checks import tensors_in
from ..._core.torch_private import is_stored
from ..._layers.base import tensor_of
from .._drop_ins.formats import PARAMETERS, STYLES, Names, StateFormat, Style
from .._drop_ins.libraries import CONVERTIBLE, Library
from .._drop_ins.library_norm import LibraryNorm, Path, member_at
from .._drop_ins.two_norms import kind_of_real, split_norm
from .calls import Call, Signature, arguments_for, map_parts
from .closed_world import ClosedWorld
from .rules import tensors_of
from .trial import Function, Trial, is_float, twin_of

HALF_DTYPES = (torch.float16, torch.bfloat16)
# Of the input, and of the state.
_PRECISIONS = [
    *((a, b) for a in (torch.float32, torch.float64) for b in (torch.float32, torch.float64)),
    *((low, other) for low in HALF_DTYPES for other in (low, torch.float32)),
    *((torch.float32, low) for low in HALF_DTYPES),
]


@dataclass(frozen=True, slots=True)
class Habits:
    first_tensor: tuple[Path, str] | None  # a parameter or else a buffer, which stands for all
    output_dtypes: dict[Any, torch.dtype]  # by the dtypes of the input and of that tensor
    spares_input: bool  # the forward's backward does without the input, and the rule's does not
    is_contiguous: dict[bool, bool]  # the output, by whether a strided input is channels-last

    def output_dtype(self, module: nn.Module, dtype: torch.dtype) -> torch.dtype | None:
        """Return the dtype that the forward gives for such input, or None if that is unknown."""
        if self.first_tensor is None:
            return self.output_dtypes.get((dtype, None))
        path, name = self.first_tensor
        owner = member_at(module, path)
        state = tensor_of(owner, name)
        # We keep statistics in float32, so only autocast tells that a model is not 16-bit itself.
        is_widened = dtype in HALF_DTYPES and name in owner._buffers
        if is_widened and not torch.is_autocast_enabled(state.device.type):
            return self.output_dtypes.get((dtype, dtype))
        return self.output_dtypes.get((dtype, state.dtype))

    def before_rule(self, args: Any, x: Tensor, dtype: torch.dtype) -> Any:
        """Adapt the arguments, whose first tensor is `x`, for an output of this dtype."""
        if dtype != x.dtype and dtype.itemsize > x.dtype.itemsize:
            return map_parts(lambda part: part.to(dtype), args)
        if self.spares_input and torch.is_grad_enabled() and not is_stored():
            return map_parts(Tensor.clone, args)
        return args

    def after_rule(self, output: Any, x: Tensor, dtype: torch.dtype) -> Any:
        if dtype != x.dtype:
            output = map_parts(lambda part: part.to(dtype), output)
        if not x.is_contiguous() and self.is_contiguous[x.ndim > 2 and x.stride(1) == 1]:
            output = map_parts(Tensor.contiguous, output)
        return output


def habits_of(world: ClosedWorld, trial: Trial, state: nn.Module, by_rule: Function) -> Habits:
    forward, is_complex = partial(trial.forward_in, world), trial.call.signature.is_complex

    def output_for(change_input: Any, change_state: Any = Tensor.clone) -> Tensor | None:
        with contextlib.suppress(Exception):  # what the forward refuses, nobody relies on
            return tensors_in(trial.run(forward, twin_of(state, change_state), change_input))[0]
        return None

    spares_input = any(
        _saves_input(trial, by_rule, state, order, of_input)
        and not _saves_input(trial, forward, state, order, of_input)
        for order in (Tensor.clone, _transposed)
        for of_input in (True, False)
    )
    outputs = {True: output_for(_channels_last), False: output_for(_transposed)}
    is_contiguous = {key: y is not None and y.is_contiguous() for key, y in outputs.items()}

    floats = {place: tensor for place, tensor in tensors_of(state).items() if is_float(tensor)}
    read = [(path, name) for path, reads in world.guard.members.items() for name in reads.tensors]
    read.sort(key=lambda place: place[1] in member_at(state, place[0])._buffers)
    first = next(filter(floats.__contains__, read), None)
    output_dtypes: dict[Any, torch.dtype] = {}
    world.widens = False
    for of_input, of_state in _PRECISIONS:
        if not (is_complex and of_input in HALF_DTYPES):  # torch has few operations for those
            y = output_for(partial(_cast, of_input), partial(_cast, of_state))
            key = (
                _cast(of_input, trial.parts[0]).dtype,
                first and _cast(of_state, floats[first]).dtype,
            )
            precision = of_input if y is None else y.dtype.to_real()
            output_dtypes.setdefault(key, _cast(precision, trial.parts[0]).dtype)
    return Habits(first, output_dtypes, spares_input, is_contiguous)


def _saves_input(
    trial: Trial, function: Function, state: nn.Module, order: Callable[..., Tensor], of_input: bool
) -> bool:
    """Tell whether a backward to the input, or else to the state, needs the input's memory."""
    twin, leaves = trial.differentiable(state)
    for leaf in leaves.values():
        leaf.requires_grad_(not of_input)
    given = [order(x).detach().requires_grad_(of_input).clone() for x in trial.parts]
    saved: list[Tensor] = []
    try:
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
            function(twin, arguments_for(trial.call.signature, given))
    except RuntimeError:  # a `view` refuses these strides, so no caller has them
        return True
    memory = {tensor.untyped_storage().data_ptr() for tensor in saved}
    return all(x.untyped_storage().data_ptr() in memory for x in given)


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _transposed(x: Tensor) -> Tensor:
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def _cast(precision: torch.dtype, t: Tensor) -> Tensor:
    dtype = torch.promote_types(precision, torch.complex64) if t.is_complex() else precision
    return t.to(dtype, copy=True) if is_float(t) else t.clone()


_NORM = re.compile(r"(?i:norm(?!al(?!i)))|(?<![A-Z]{2})[BGIL]N(?![A-Za-z])")
_COMPLEX = re.compile(r"(?i:complex|cplx|cvnn|radial)|\.(c|C|CV)(?=[A-Z][a-z]|BN|LN|RMS)")
_IMAGINARY = re.compile(r"(?i)(^|_)(i|im|imag|imaginary)($|_)")
_REAL = re.compile(r"(?i)(^|_)(r|re|real)($|_)")
_ANY_SPLIT = CONVERTIBLE["asteroid"]  # the rows of split layers differ only in names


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
    for name, library in sorted(
        CONVERTIBLE.items(), key=lambda row: not row[0].startswith(package)
    ):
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
