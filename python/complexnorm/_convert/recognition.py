"""Finds other libraries' layers by their structure."""

import dataclasses
import re
from collections.abc import Mapping

from torch import Tensor, nn

from .._core.torch_private import RealBatchNorm
from .._drop_ins.base import BaseDropIn
from .._drop_ins.two_norms import KINDS
from .._libraries.state_formats import PARAMETERS, StateFormat
from .._libraries.table import LIBRARIES, Kind, libraries_of

_REAL, _IMAGINARY = re.compile("real|re|r"), ("imaginary", "imag", "im", "i")
_REAL_NORMS = (RealBatchNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_POOLS_OVER_THE_BATCH = (
    "it normalises each element over all leading axes, the batch included, which is not what a "
    "layer or RMS norm does"
)


class Refusal(Exception):
    """Why a look-alike stays in place. The message completes "left alone, because"."""


@dataclasses.dataclass
class Resemblance:
    libraries: list[str]  # whose layer has this structure, the likeliest first
    by_name: bool  # whether its state or children also have the names of such a layer's
    children: tuple[str, ...] = ()  # of a split layer; if by name, the real part's first
    holder: str | None = None  # the name of a list that holds those
    renamed: dict[str, str] = dataclasses.field(default_factory=dict)  # the library's to its own
    objection: str | None = None  # the reason to leave it alone, if that is known already

    def describe(self, layer: BaseDropIn | None = None) -> str:
        if self.children and (layer is None or LIBRARIES[layer._library].children != self.children):
            return "two real norms"
        return self.libraries[0] if layer is None else layer._library


def resemblance_of(module: nn.Module) -> Resemblance | None:
    found = (
        _split_resemblance(module)
        or _whitening_resemblance(module)
        or _per_sample_resemblance(module)
    )
    if found is not None:
        package = type(module).__module__.partition(".")[0].lower()
        found.libraries.sort(key=lambda name: not name.startswith(package))
    return found


def _split_resemblance(module: nn.Module) -> Resemblance | None:
    holder: str | None = None
    children: Mapping[str, nn.Module | None] = module._modules
    if len(children) == 1:
        ((holder, child),) = children.items()
        children = child._modules if isinstance(child, nn.ModuleList | nn.ModuleDict) else {}
    kinds = set(map(kind_of_real, children.values()))
    if len(children) != 2 or len(kinds) > 1 or (kind := kinds.pop()) is None:
        return None
    named = named_for_parts(*children)
    parts = named or tuple(children)
    of_kind = libraries_of("instance" if kind == "group" else kind)
    split = [name for name, library in of_kind.items() if library.children]
    libraries = [name for name in split if LIBRARIES[name].children == parts] or split
    return Resemblance(libraries, bool(named) and holder is None, parts, holder)


def kind_of_real(norm: nn.Module | None) -> Kind | None:
    if isinstance(norm, RealBatchNorm):
        return "batch"
    return next((kind for real, kind in KINDS.items() if isinstance(norm, real)), None)


def named_for_parts(first: str, second: str) -> tuple[str, ...]:
    """Both names, the real part's first, if they are like bn_re and bn_im."""
    for real, imaginary in ((first, second), (second, first)):
        for found in _REAL.finditer(real.lower()):
            before, after = found.string[: found.start()], found.string[found.end() :]
            if any(imaginary.lower() == before + word + after for word in _IMAGINARY):
                return real, imaginary
    return ()


def _whitening_resemblance(module: nn.Module) -> Resemblance | None:
    declared = _declared_names(module)
    formats = {
        name: library.state
        for name, library in libraries_of("batch").items()
        if not library.children
    }
    by_name = [name for name, state in formats.items() if _resembles(module, declared, state)]
    renamings = {name: _renaming(module, state) for name, state in formats.items()}
    for renamed in filter(None, renamings.values()):
        libraries = [name for name in formats if renamings[name] == renamed]
        return Resemblance(libraries, bool(by_name), renamed=renamed)
    return Resemblance(by_name, True) if by_name else None


def _per_sample_resemblance(module: nn.Module) -> Resemblance | None:
    """State alone cannot tell a layer norm from an RMS norm, so that is left to the proof."""
    declared, state = _declared_names(module), own_state(module)
    if "combined_dimensions" in declared and "normalized_shape" in declared:
        return Resemblance(["torchcvnn"], False, objection=_POOLS_OVER_THE_BATCH)
    if any(map(nn.parameter.is_lazy, state.values())):
        return None
    kinds: tuple[Kind, ...] = (
        ("group",) if "num_groups" in declared else ("instance", "layer", "rms")
    )
    libraries = []
    for name, library in libraries_of(*kinds).items():
        if library.children or not declared.issuperset(library.state.fields["weight"].names):
            continue
        if state:
            fits = library.state.channels(with_flat_rows(module, state)) is not None
        else:  # a real norm without parameters has the same attributes
            title = f"{type(module).__module__}.{type(module).__name__}".lower()
            fits = declared.issuperset(library.options) and bool(re.search("complex|cplx", title))
        if fits:
            libraries.append(name)
    return Resemblance(libraries, False) if libraries else None


def with_flat_rows(module: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state with one axis in the place of a layer norm's `normalized_shape`."""
    row = vars(module).get("normalized_shape")
    if not (isinstance(row, (tuple, list)) and row):
        return state
    return {
        name: tensor.flatten(-len(row)) if tensor.shape[-len(row) :] == tuple(row) else tensor
        for name, tensor in state.items()
    }


def _renaming(module: nn.Module, state_format: StateFormat) -> dict[str, str]:
    """New names, if it has the format's state but for some buffers' names. Order pairs those."""
    state = own_state(module)
    if isinstance(module, _REAL_NORMS) or any(map(nn.parameter.is_lazy, state.values())):
        return {}
    fields = {
        name: field
        for role, field in state_format.fields.items()
        if role not in PARAMETERS
        for name in field.names
    }
    missing = [name for name in fields if name not in state]
    unknown = [name for name in state if name in module._buffers and name not in fields]
    renamed: dict[str, str] = {}
    for name in missing:
        ndim = len(fields[name].shape(1))
        if alike := [other for other in unknown if state[other].ndim == ndim]:
            unknown.remove(renamed.setdefault(name, alike[0]))
    canonical = under_library_names(state, renamed)
    statistics = state_format.fields["mean"].names + state_format.fields["cov"].names
    is_whole = all(name in canonical for name in statistics)
    return renamed if is_whole and state_format.channels(canonical) is not None else {}


def under_library_names(state: dict[str, Tensor], renamed: dict[str, str]) -> dict[str, Tensor]:
    back = {own: name for name, own in renamed.items()}
    return {back.get(name, name): tensor for name, tensor in state.items()}


def _declared_names(module: nn.Module) -> set[str]:
    """Found without getattr, which would run a parametrisation."""
    names = {*vars(module), *module._parameters.keys(), *module._buffers.keys()}
    if "parametrizations" in module._modules:
        names.update(module.get_submodule("parametrizations")._modules.keys())
    return names


def _resembles(module: nn.Module, declared: set[str], state_format: StateFormat) -> bool:
    """Whether it has the format's matrices. Layer and group norms have no running ones."""
    weight, cov = state_format.fields["weight"], state_format.fields["cov"]
    untracked = "track_running_stats" in declared and not vars(module).get("track_running_stats")
    if not declared.issuperset(cov.names) and not (untracked and declared.issuperset(weight.names)):
        return False
    # A real batch norm has some of these names too, but for vectors.
    state = own_state(module)
    ndims_match = [
        state[name].ndim == len(field.shape(1))
        for field in (weight, cov)
        for name in field.names
        if name in state
    ]
    if ndims_match:
        return all(ndims_match)
    return declared.issuperset(cov.names) and not isinstance(module, _REAL_NORMS)


def own_state(module: nn.Module) -> dict[str, Tensor]:
    tensors = (*module._parameters.items(), *module._buffers.items())
    return {name: tensor for name, tensor in tensors if tensor is not None}
