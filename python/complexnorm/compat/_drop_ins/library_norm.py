"""Computes a library's norm from a module that has its state: a drop-in, or a converted one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core.call import GROUP, RMS, ROWS, SPLIT, WHITEN, Form, Kind, Spec, State
from ..._core.checks import check_eps, check_groups
from ..._core.collectives import GroupHandle
from ..._core.forms import Input
from ..._core.packing import Tensors, pack
from ..._layers.activation import normalize_and_activate
from ..._layers.base import assign, identity, tensor_of, widen_statistics
from ..._layers.running import COUNTER, batch_norm_spec
from .formats import ROLES, Names, Role, Style
from .libraries import Library

Path = tuple[str, ...]  # from a module to one inside it


def member_at(module: Any, path: Path) -> Any:
    for name in path:
        module = None if module is None else module._modules.get(name)
    return module


class Options(NamedTuple):
    """What users can ask of us, beyond what the library's own layer does."""

    activation: nn.Module | None = None
    inplace: bool = False
    use_global_stats: bool = False
    sync: GroupHandle | None = None


NO_OPTIONS = Options()


@dataclass(slots=True)
class LibraryNorm:
    """All about a layer that is not its state, its mode, its eps or its momentum."""

    library: Library
    kind: Kind
    style: Style
    names: Names
    shape: tuple[int, ...]  # the count of channels, or the axes that a layer norm normalises
    dim: int = 1  # the axis of the channels
    groups: int | None = None
    parts: tuple[Path, ...] = ()  # to the two real norms of a split layer, the real part's first
    centre: bool = True
    scale: bool = True
    eps_name: str = "eps"
    form: Form = field(init=False)

    def __post_init__(self) -> None:
        if self.kind in ("layer", "rms"):
            self.form = Form(self.style.layout, -1, row=self.shape, keeps_strides=bool(self.parts))
        else:
            self.form = Form(self.style.layout, self.dim, self.shape[0])

    def owners(self, module: nn.Module) -> Sequence[Any]:
        """List the modules that have the state and the settings."""
        if not self.parts:
            return (module,)
        return member_at(module, self.parts[0]), member_at(module, self.parts[1])

    def normalize(self, owners: Sequence[Any], options: Options, input: Input) -> Input:
        spec, state = self.describe(owners, options)
        return normalize_and_activate(input, self.form, spec, state, options.activation)

    def describe(self, owners: Sequence[Any], options: Options) -> tuple[Spec, State]:
        """Say what the layer computes in its present mode, apart from an activation."""
        library, first = self.library, owners[0]
        statistic = SPLIT if self.parts else RMS if self.kind == "rms" else WHITEN
        if self.kind == "batch":
            _, inplace, frozen, sync = options
            state = self._batch_norm_state(owners, learns=first.training and not frozen)
            formula = library.state.packings, library.conventions
            spec = batch_norm_spec(first, state, statistic, frozen, inplace, sync, *formula)
        else:
            eps, state = (
                check_eps(getattr(first, self.eps_name)),
                _read_state(owners, self.names[:2]),
            )
            pooling = ROWS if self.kind in ("layer", "rms") else GROUP
            members = 1 if self.groups is None else check_groups(self.groups, self.shape[0])
            spec = Spec(eps, statistic, pooling, members, packings=library.state.packings)
        if not (self.centre and self.scale):
            spec = spec._replace(centre=self.centre, scale=self.scale)
        return spec, state

    def _batch_norm_state(self, owners: Sequence[Any], learns: bool) -> State:
        # Unlike torch's layer, these libraries' ignore any statistics while they do not track.
        if not (self.parts or getattr(owners[0], "track_running_stats", True)):
            return _read_state(owners, self.names[:2])
        if learns:
            for owner in owners:
                widen_statistics(owner)
        counts = learns and (self.library.counts or owners[0].momentum is None)
        state = _read_state(owners, self.names if counts else self.names[:4])
        if (
            not (self.centre and self.scale)
            and (counter := tensor_of(owners[0], COUNTER)) is not None
        ):
            mean = state.running_mean if self.centre else self._zeros("mean", counter.device)
            cov = state.running_cov if self.scale else self._zeros("cov", counter.device)
            state = state._replace(running_mean=mean, running_cov=cov)
        return state

    def _zeros(self, role: Role, device: torch.device) -> Tensors:
        """Make a stand-in for a statistic that the layer neither stores nor applies."""
        stored = self.library.state.fields[role]
        return tuple(torch.zeros(stored.shape(self.shape[0]), device=device) for _ in stored.names)

    def reset_running_stats(self, module: nn.Module) -> None:
        """Return to the library's initial statistics."""
        self._assign(module, "mean", 0)
        self._assign(module, "cov", self.library.variance * identity())
        self._assign(module, "counter", 0)

    def reset_parameters(self, module: nn.Module) -> None:
        """Return to the library's initial statistics, weight and bias."""
        self.reset_running_stats(module)
        self._assign(module, "bias", 0)
        weight = self._assign(module, "weight", self.library.weight * identity())
        if weight and (spread := self.library.weight_spread):
            _, off_diagonal, _ = weight
            nn.init.uniform_(off_diagonal, -spread, spread)

    def _assign(self, module: nn.Module, role: Role, value: Tensor | float) -> Tensors:
        """Set and return a role's tensors, from a value that broadcasts to the native shape."""
        stored = _read_state(self.owners(module), self.names)[ROLES.index(role)]
        value = torch.as_tensor(value, dtype=torch.float64, device="cpu")
        sources: Tensors = (value,) * len(stored)
        if stored and role != "counter":
            entries = (2, 2) if role in ("weight", "cov") else (2,)
            native = value.expand(math.prod(self.shape), *entries)
            sources = pack(native, self.library.state.fields[role].packing, stored)
        for target, source in zip(stored, sources, strict=True):
            assign(target, source.reshape(target.shape) if target.numel() else source)
        return stored


def _read_state(owners: Sequence[Any], names: Names) -> State:
    """Read the roles that `names` has. One is absent if its tensors are None."""
    if len(owners) == 2:
        return _read_pairs(owners[0], owners[1], names)
    (owner,) = owners
    registered = {**owner._parameters, **owner._buffers}  # getattr is ten times slower
    state = []
    for of_role in names:
        tensors: tuple[Any, ...] = ()
        for name in of_role:
            tensors += (registered[name] if name in registered else getattr(owner, name, None),)
        state.append(tensors if tensors and tensors[0] is not None else ())
    return State(*state)


def _read_pairs(re: Any, im: Any, names: Names) -> State:
    of_re, of_im = {**re._parameters, **re._buffers}, {**im._parameters, **im._buffers}
    state: list[Any] = []
    for of_role in names:
        try:
            pair = (of_re[of_role[0]], of_im[of_role[0]]) if of_role else (None, None)
        except KeyError:  # it is parametrised, say, or this is a replica of DataParallel
            pair = getattr(re, of_role[0]), getattr(im, of_role[0])
        state.append(() if pair[0] is None else pair)
    return State(*state)
