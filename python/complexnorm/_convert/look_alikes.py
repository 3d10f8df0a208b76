"""Names the modules that look like complex norms, but that `convert` can do nothing with."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import nn

from .._core.containers import tensors_in
from .._libraries.table import Kind
from .inputs import Inputs
from .nearest import Probe, looks_normalised
from .recognition import kind_of_real, named_for_parts, own_state

_NORM = re.compile(r"(?i:norm(?!al(?!i)))|(?<![A-Z]{2})[BGIL]N(?![A-Za-z])")
_COMPLEX = re.compile(r"(?i:complex|cplx|radial)|^(c|C|CV)(?=[A-Z][a-z]|BN|LN|RMS)")
_COMPLEX_PACKAGE = re.compile(r"(?i)complex|cplx|cvnn")
_PART = re.compile(r"(?i)(^|_)(i|im|imag)$")
_COVARIANCE = re.compile(r"(?i)(gamma|cov|running|v).*(ri|ii)$")
_KINDS: tuple[Kind, ...] = ("rms", "batch", "group", "instance", "layer")


class RealNorms(NamedTuple):
    """Two children of a larger module: a real norm, or a list of them, for each part."""

    names: tuple[str, ...]
    kind: Kind


def real_norms_in(module: nn.Module) -> Iterator[RealNorms]:
    def kind_of(child: nn.Module | None) -> Kind | None:
        norms = list(child) if isinstance(child, nn.ModuleList) else [child]
        kinds = set(map(kind_of_real, norms))
        return kinds.pop() if len(kinds) == 1 else None

    kinds = {name: kind for name, child in module._modules.items() if (kind := kind_of(child))}
    for first, second in itertools.combinations(kinds, 2):
        is_a_and_b = first.endswith("_A") and second == first[:-1] + "B"
        if kinds[first] == kinds[second] and (is_a_and_b or named_for_parts(first, second)):
            yield RealNorms((first, second), kinds[first])


def has_name_of_norm(module: nn.Module) -> bool:
    return _NORM.search(type(module).__name__) is not None


def kind_by_name(module: nn.Module) -> Kind:
    name = type(module).__name__.lower()
    tracks = any("running" in key for key in module.state_dict()) or "bn" in name
    return next((kind for kind in _KINDS if kind in name), "batch" if tracks else "layer")


def looks_like_complex_norm(module: nn.Module, inputs: Mapping[nn.Module, Inputs]) -> bool:
    state, is_named = own_state(module), has_name_of_norm(module)
    if sum(_COVARIANCE.match(name) is not None for name in state) >= 2:
        return True
    has_parts = any(t.is_complex() or _PART.search(name) for name, t in state.items())
    if is_named and (has_parts or _COMPLEX.search(type(module).__name__)):
        return True
    if module not in inputs:
        return is_named and _COMPLEX_PACKAGE.search(type(module).__module__) is not None
    probe = Probe.of(module, inputs[module])
    if probe is None or _passes_all_to_a_real_norm(module, inputs):
        return False
    return is_named or looks_normalised(probe)


def _passes_all_to_a_real_norm(module: nn.Module, inputs: Mapping[nn.Module, Inputs]) -> bool:
    """Then the axis of two parts is just another axis to it."""

    def sizes(member: nn.Module) -> set[int]:
        calls = inputs[member].calls.values() if member in inputs else ()
        return {x.numel() for call in calls for x in tensors_in(call) if not x.is_complex()}

    has_one_tensor = all(len(tensors_in(call)) == 1 for call in inputs[module].calls.values())
    norms = filter(kind_of_real, module.children())
    return has_one_tensor and any(sizes(norm) & sizes(module) for norm in norms)
