"""Proposes drop-ins for a layer that resembles another library's."""

import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, get_args

import torch
from torch import nn

from .._core.checks import check_normalized_shape
from .._core.torch_private import RealBatchNorm, has_hooks, is_compiled
from .._drop_ins.base import BaseDropIn
from .._drop_ins.building import Interface, around, around_two_norms
from .._drop_ins.two_norms import KINDS, settings_of
from .._libraries.constructors import Configuration
from .._libraries.state_formats import PARAMETERS, StateFormat
from .._libraries.table import LIBRARIES, CommonStyle, RowStyle, SplitStyle
from .recognition import Refusal, Resemblance, own_state, under_library_names, with_flat_rows

_STATE_DICT_METHODS = (
    "state_dict",
    "_save_to_state_dict",
    "_load_from_state_dict",
    "get_extra_state",
)


def candidates(module: nn.Module, resemblance: Resemblance) -> Iterator[BaseDropIn]:
    """Drop-ins around the module's tensors: one for each format that fits, in each input form.

    Pasted copies often take their input in another form than the layer they were copied from.
    """
    if resemblance.objection:
        raise Refusal(resemblance.objection)
    children, libraries, renamed = resemblance.children, resemblance.libraries, resemblance.renamed
    holder = module.get_submodule(resemblance.holder or "")
    owners = [holder.get_submodule(child) for child in children] or [module]
    _check_nothing_is_lost(module, owners)
    if children:
        _check_children(module, owners)
    fitting = [name for name in libraries if renamed or _fits(owners[0], LIBRARIES[name].state)]
    if not fitting:
        shapes = {name: tuple(t.shape) for name, t in module.state_dict().items()}
        raise Refusal(f"its state is not that of {' or '.join(libraries)}: it has {shapes}")

    arguments = _arguments(module)
    styles = get_args(CommonStyle) + (get_args(SplitStyle) if children else ())
    styles += get_args(RowStyle) if isinstance(owners[0], nn.LayerNorm) else ()
    orders = [children] if resemblance.by_name or not children else [children, children[::-1]]
    for parts, style in itertools.product(orders, styles):
        if len(arguments) != (2 if style == "pair" else 1):
            continue
        formats: list[StateFormat] = []
        for name in sorted(fitting, key=lambda name: LIBRARIES[name].call_style != style):
            if LIBRARIES[name].state not in formats:
                formats.append(LIBRARIES[name].state)
                interface = Interface(name, style, arguments, parts, resemblance.holder)
                yield _build(module, owners[0], interface, renamed)


def _build(
    module: nn.Module, owner: nn.Module, interface: Interface, renamed: dict[str, str]
) -> BaseDropIn:
    if interface.children and LIBRARIES[interface.library].kind != "batch":
        return around_two_norms(module, interface)
    try:
        return around(module, interface, _configuration(owner, interface.library, renamed), renamed)
    except (TypeError, ValueError) as error:
        raise Refusal(f"a drop-in cannot take its settings: {error}") from None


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
        bases: tuple[type, ...] = (RealBatchNorm, *KINDS, nn.Module)
        base = next(base for base in bases if isinstance(member, base))
        for method in _STATE_DICT_METHODS:
            if getattr(type(member), method) is not getattr(base, method):
                raise Refusal(f"its own {method} would be lost")
    for owner in owners:
        if owner._modules:
            raise Refusal(f"its submodules would be lost: {', '.join(owner._modules)}")


def _check_children(module: nn.Module, children: Sequence[nn.Module]) -> None:
    if own := own_state(module):
        raise Refusal(f"its own state would be lost: {', '.join(own)}")
    if children[0] is children[1]:
        raise Refusal("both parts go through one real norm")
    if any(isinstance(p, nn.SyncBatchNorm) and type(p) is not nn.SyncBatchNorm for p in children):
        raise Refusal("a subclass of SyncBatchNorm cannot be probed on one rank")
    if None in map(settings_of, children):
        raise Refusal("its real norms are subclasses, or keep running statistics")

    def describe(child: nn.Module) -> tuple[object, ...]:
        shapes = {name: tensor.shape for name, tensor in own_state(child).items()}
        return type(child), getattr(child, "process_group", None), shapes, settings_of(child)

    if describe(children[0]) != describe(children[1]):
        raise Refusal("its two real norms differ in their class, settings or mode")


def _fits(owner: nn.Module, state_format: StateFormat) -> bool:
    """Whether the shapes are the format's, and each field is whole and of the right kind."""
    state = own_state(owner)
    if any(nn.parameter.is_lazy(tensor) for tensor in state.values()):
        raise Refusal("its parameters are not initialised yet")
    for role, field in state_format.fields.items():
        home = owner._parameters if role in PARAMETERS else owner._buffers
        if state.keys() & field.names and any(home.get(name) is None for name in field.names):
            return False
    return (
        not any(tensor.ndim for tensor in state.values())
        or state_format.channels(with_flat_rows(owner, state)) is not None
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
    library, attributes = LIBRARIES[name], dict(vars(owner))
    state = with_flat_rows(owner, under_library_names(own_state(owner), renamed))
    if "variance_epsilon" in attributes:
        attributes["eps"] = attributes["variance_epsilon"]
    for setting in ("eps", "momentum") if library.kind == "batch" else ("eps",):
        if setting not in attributes:
            raise Refusal(f"it has no attribute {setting}")
    counts = "num_complex_features", "num_features", "num_channels"
    channels: Any = library.state.channels(state) or next(
        filter(None, map(attributes.get, counts)), None
    )
    if "normalized_shape" in library.options:
        row = check_normalized_shape(attributes.get("normalized_shape", channels))
        attributes["normalized_shape"], channels = row, math.prod(row)
    return Configuration(
        channels=channels,
        eps=attributes["eps"],
        momentum=attributes.get("momentum"),
        affine=any(isinstance(tensor, nn.Parameter) for tensor in own_state(owner).values()),
        track_running_stats=attributes.get("track_running_stats", bool(list(owner.buffers()))),
        options={key: attributes[key] for key in library.options if key in attributes},
    )
