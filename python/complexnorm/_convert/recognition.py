"""Finds other libraries' layers by their structure, and proposes drop-ins for them."""

import dataclasses
import inspect
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

import torch
from torch import Tensor, nn

from .._core.torch_private import RealBatchNorm, has_hooks, is_compiled
from .._drop_ins.building import Source, around
from .._drop_ins.layer import DropIn
from .._drop_ins.split import settings_of
from .._libraries.constructors import Configuration
from .._libraries.state_formats import PARAMETERS, StateFormat
from .._libraries.table import LIBRARIES, CommonStyle, SplitStyle

_REAL, _IMAGINARY = re.compile("real|re|r"), ("imaginary", "imag", "im", "i")
_REAL_NORMS = (RealBatchNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_STATE_DICT_METHODS = (
    "state_dict",
    "_save_to_state_dict",
    "_load_from_state_dict",
    "get_extra_state",
)


class Refusal(Exception):
    """Why a look-alike stays in place. The message completes "left alone, because"."""


@dataclasses.dataclass
class Resemblance:
    libraries: list[str]  # whose layer has this structure, the likeliest first
    by_name: bool  # whether its state or children also have the names of such a layer's
    children: tuple[str, ...] = ()  # of a split layer; if by name, the real part's first
    holder: str | None = None  # the name of a list that holds those
    renamed: dict[str, str] = dataclasses.field(
        default_factory=dict
    )  # from the library's names to its own

    def describe(self, layer: DropIn | None = None) -> str:
        if self.children and (layer is None or LIBRARIES[layer._library].children != self.children):
            return "two real norms"
        return self.libraries[0] if layer is None else layer._library


def resemblance_of(module: nn.Module) -> Resemblance | None:
    found = _split_resemblance(module) or _whitening_resemblance(module)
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
    if len(children) != 2 or not all(isinstance(c, RealBatchNorm) for c in children.values()):
        return None
    named = _named_for_parts(*children)
    parts = named or tuple(children)
    split = [name for name, library in LIBRARIES.items() if library.children]
    libraries = [name for name in split if LIBRARIES[name].children == parts] or split
    return Resemblance(libraries, bool(named) and holder is None, parts, holder)


def _named_for_parts(first: str, second: str) -> tuple[str, ...]:
    """Both names, the real part's first, if they are like bn_re and bn_im."""
    for real, imaginary in ((first, second), (second, first)):
        for found in _REAL.finditer(real.lower()):
            before, after = found.string[: found.start()], found.string[found.end() :]
            if any(imaginary.lower() == before + word + after for word in _IMAGINARY):
                return real, imaginary
    return ()


def _whitening_resemblance(module: nn.Module) -> Resemblance | None:
    declared = _declared_names(module)
    formats = {name: library.state for name, library in LIBRARIES.items() if not library.children}
    by_name = [name for name, state in formats.items() if _resembles(module, declared, state)]
    renamings = {name: _renaming(module, state) for name, state in formats.items()}
    for renamed in filter(None, renamings.values()):
        libraries = [name for name in formats if renamings[name] == renamed]
        return Resemblance(libraries, bool(by_name), renamed=renamed)
    return Resemblance(by_name, True) if by_name else None


def _renaming(module: nn.Module, state_format: StateFormat) -> dict[str, str]:
    """New names, if it has the format's state but for some buffers' names. Order pairs those."""
    state = _own_state(module)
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
    canonical = _under_library_names(state, renamed)
    statistics = state_format.fields["mean"].names + state_format.fields["cov"].names
    is_whole = all(name in canonical for name in statistics)
    return renamed if is_whole and state_format.channels(canonical) is not None else {}


def _under_library_names(state: dict[str, Tensor], renamed: dict[str, str]) -> dict[str, Tensor]:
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
    state = _own_state(module)
    ndims_match = [
        state[name].ndim == len(field.shape(1))
        for field in (weight, cov)
        for name in field.names
        if name in state
    ]
    if ndims_match:
        return all(ndims_match)
    return declared.issuperset(cov.names) and not isinstance(module, _REAL_NORMS)


def _own_state(module: nn.Module) -> dict[str, Tensor]:
    tensors = (*module._parameters.items(), *module._buffers.items())
    return {name: tensor for name, tensor in tensors if tensor is not None}


def candidates(module: nn.Module, resemblance: Resemblance) -> Iterator[DropIn]:
    """Drop-ins around the module's tensors: one for each format that fits, in each input form.

    Pasted copies often take their input in another form than the layer they were copied from.
    """
    children, libraries, renamed = resemblance.children, resemblance.libraries, resemblance.renamed
    holder = module.get_submodule(resemblance.holder or "")
    owners = [holder.get_submodule(child) for child in children] or [module]
    _check_nothing_is_lost(module, owners)
    if children:
        _check_children(module, owners)
    fitting = [name for name in libraries if renamed or _fits(owners, LIBRARIES[name].state)]
    if not fitting:
        shapes = {name: tuple(t.shape) for name, t in module.state_dict().items()}
        raise Refusal(f"its state is not that of {' or '.join(libraries)}: it has {shapes}")

    arguments = _arguments(module)
    styles = get_args(CommonStyle) + (get_args(SplitStyle) if children else ())
    orders = [children] if resemblance.by_name or not children else [children, children[::-1]]
    for parts, style in itertools.product(orders, styles):
        if len(arguments) != (2 if style == "pair" else 1):
            continue
        formats: list[StateFormat] = []
        for name in sorted(fitting, key=lambda name: LIBRARIES[name].call_style != style):
            if LIBRARIES[name].state not in formats:
                formats.append(LIBRARIES[name].state)
                source = Source(module, parts, resemblance.holder, renamed)
                try:
                    configuration = _configuration(owners[0], name, renamed)
                    layer = around(source, name, style, arguments, configuration)
                except (TypeError, ValueError) as error:
                    raise Refusal(f"a drop-in cannot take its settings: {error}") from None
                yield layer


def _check_nothing_is_lost(module: nn.Module, owners: Sequence[nn.Module]) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise Refusal("it is TorchScript")
    for member in (module, *owners):
        if "parametrizations" in member._modules:
            raise Refusal("its parametrisations would be lost")
        if has_hooks(member):
            raise Refusal("its hooks would be lost")
        if "forward" in vars(member) or is_compiled(member):
            raise Refusal("its forward was replaced or compiled, which would be lost")
        base = RealBatchNorm if isinstance(member, RealBatchNorm) else nn.Module
        for method in _STATE_DICT_METHODS:
            if getattr(type(member), method) is not getattr(base, method):
                raise Refusal(f"its own {method} would be lost")
    for owner in owners:
        if owner._modules:
            raise Refusal(f"its submodules would be lost: {', '.join(owner._modules)}")


def _check_children(module: nn.Module, children: Sequence[nn.Module]) -> None:
    if own := _own_state(module):
        raise Refusal(f"its own state would be lost: {', '.join(own)}")
    if children[0] is children[1]:
        raise Refusal("both parts go through one batch norm")
    if any(isinstance(p, nn.SyncBatchNorm) and type(p) is not nn.SyncBatchNorm for p in children):
        raise Refusal("a subclass of SyncBatchNorm cannot be probed on one rank")

    def describe(child: nn.Module) -> tuple[object, ...]:
        shapes = {name: tensor.shape for name, tensor in _own_state(child).items()}
        return type(child), getattr(child, "process_group", None), shapes, *settings_of(child)

    if describe(children[0]) != describe(children[1]):
        raise Refusal("its two batch norms differ in their class, settings or mode")


def _fits(owners: Sequence[nn.Module], state_format: StateFormat) -> bool:
    """Whether the shapes are the format's, and each field is whole and of the right kind."""
    owner = owners[0]  # the children of a split layer are alike
    state = _own_state(owner)
    if any(nn.parameter.is_lazy(tensor) for tensor in state.values()):
        raise Refusal("its parameters are not initialised yet")
    for role, field in state_format.fields.items():
        home = owner._parameters if role in PARAMETERS else owner._buffers
        if state.keys() & field.names and any(home.get(name) is None for name in field.names):
            return False
    return (
        not any(tensor.ndim for tensor in state.values())
        or state_format.channels(state) is not None
    )


def _arguments(module: nn.Module) -> list[str]:
    if type(module).forward is nn.Module.forward:
        raise Refusal("it is a container, and the code that calls its norms lies in another module")
    signature = inspect.signature(module.forward)
    parameters = signature.parameters.values()
    plain = all(p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)
    if not plain or len(parameters) not in (1, 2):
        raise Refusal(f"no drop-in is called as forward{signature}")
    return list(signature.parameters)


def _configuration(owner: nn.Module, name: str, renamed: dict[str, str]) -> Configuration:
    library, state, attributes = (
        LIBRARIES[name],
        _under_library_names(_own_state(owner), renamed),
        vars(owner),
    )
    declared: Any = attributes.get("num_complex_features", attributes.get("num_features"))
    for setting in ("eps", "momentum"):
        if setting not in attributes:
            raise Refusal(f"it has no attribute {setting}")
    return Configuration(
        library.state.channels(state) or declared,
        attributes["eps"],
        attributes["momentum"],
        any(isinstance(tensor, nn.Parameter) for tensor in state.values()),
        attributes.get("track_running_stats", bool(list(owner.buffers()))),
        options={key: attributes[key] for key in library.options if key in attributes},
    )
