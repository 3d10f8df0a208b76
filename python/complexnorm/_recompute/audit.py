"""Watches a run of the example for writes that no version counter shows.

`.data`, collectives, NumPy and DLPack write like that. A replay would not repeat the write, so a
norm near one must not recompute. The audit looks for the write itself, since it may have changed
no value on the example, and also compares what can be recomputed with what was saved.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode

from .._core.call import Form, Spec, State
from .._core.containers import bytes_of, tensors_in
from .._core.input import Input, shaped_like
from .._core.torch_private import paused, version_of, without_context, written_arguments
from .._routes.checked import checked_call
from .._routes.normalize import run
from . import release
from .replays import NormReplay, StandIn

# Beside those that torch tags as pointwise. A cast or a dropout may later return its input itself,
# so a write to its result counts too.
_ELEMENTWISE = {"complex", "leaky_relu", "gelu", "_to_copy", "native_dropout"}
# A replay copies their second argument only when the next norm is called.
_WITH_PARAMETER = {"_prelu_kernel", "_mod_relu"}


@dataclass
class Findings:
    """What audits have found out about the norms."""

    # What kept each call from recomputing, with None for nothing.
    obstacles: dict[nn.Module, set[str | None]] = field(default_factory=lambda: defaultdict(set))
    unsafe: set[nn.Module] = field(default_factory=set)  # they must not recompute
    gaining: set[nn.Module] = field(default_factory=set)  # they would have released a tensor


@dataclass
class _Followed:
    """A norm's input or output, or a slope or a result of an elementwise operation after it."""

    tensor: Tensor
    storage: UntypedStorage
    version: int
    norms: set[nn.Module]
    writes: int = 0

    def has_unseen_write(self) -> bool:
        return (
            self.version + self.writes > (version_of(self.tensor) or 0)
            or self.storage is not self.tensor.untyped_storage()  # after `tensor.data = ...`
        )


class Audit(TorchDispatchMode):
    """Norms hand their calls to `normalize` while this mode is on."""

    supports_higher_order_operators = True

    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self._findings = findings
        # By address, which also finds the aliases that DLPack makes. None of it is freed meanwhile.
        self._inputs: dict[int, list[_Followed]] = defaultdict(list)
        self._results: dict[int, _Followed] = {}
        self._owners: dict[NormReplay, nn.Module] = {}
        self._large: set[NormReplay] = set()
        self._saved: list[tuple[Tensor, StandIn]] = []

    def normalize(
        self, norm: nn.Module, input: Input, form: Form, spec: Spec, state: State
    ) -> Input:
        call = checked_call(input, form, spec, state)
        with paused(self):
            reason = release.obstacle(call)
            result = run(call)
            self._findings.obstacles[norm].add(reason)
            if reason is None:
                self.collect_saved(call.input)
                if replay := release.make_replayable(call, result):
                    self._owners[replay] = norm
                    if release.is_worth_replaying(call.input, call.state):
                        self._large.add(replay)
        for x, y in zip(call.input, result.output, strict=True):
            if address := _address(x):
                self._inputs[address].append(_follow(x, {norm}))
            if address := _address(y):
                self._results[address] = _follow(y, {norm})
        return shaped_like(result.output, input, form)

    def collect_saved(self, tensors: Iterable[Tensor]) -> None:
        """Keep what a norm would release if it were called on `tensors`."""
        if self._owners:
            self._saved += [
                (saved, stand_in) for _, saved, stand_in in release.replaceable(tensors)
            ]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        written = tensors_in(written_arguments(func, args, kwargs or {}))
        for address in set(map(_address, written)):
            for followed in (self._results.get(address), *self._inputs.get(address, ())):
                if followed is not None:
                    followed.writes += 1
        name = func.__name__.partition(".")[0]
        if name == "_unsafe_view":  # it gives a temporary, as in reshape, a new counter
            self._results.pop(_address(result), None)
        elif not written and (
            name in _ELEMENTWISE | _WITH_PARAMETER or torch.Tag.pointwise in _tags(func)
        ):
            sources = filter(None, map(self._results.get, map(_address, tensors_in(args))))
            if norms := {norm for source in sources for norm in source.norms}:
                if name in _WITH_PARAMETER:
                    self._inputs[_address(args[1])].append(_follow(args[1], norms))
                for tensor in tensors_in(result):
                    if address := _address(tensor):
                        self._results.setdefault(address, _follow(tensor, norms))
        return result

    def conclude(self) -> None:
        """Add to the findings what only shows after the run."""
        unsafe = self._findings.unsafe
        for followed in self._results.values():
            # Sharing memory with NumPy, whose writes no mode sees, fixes the storage's size.
            if followed.has_unseen_write() or not followed.storage.resizable():
                unsafe |= followed.norms
        for inputs in self._inputs.values():
            unsafe.update(*[followed.norms for followed in inputs if followed.has_unseen_write()])
        for saved, stand_in in self._saved:
            norms = stand_in.view.replay.norms()
            self._findings.gaining.update(self._owners[norm] for norm in self._large & set(norms))
            can_run = stand_in.original_is_intact() and all(n.input_is_intact() for n in norms)
            if can_run and not _recomputes_the_same(stand_in, saved):
                unsafe.update(self._owners[norm] for norm in norms if norm in self._owners)


def _tags(func: Any) -> Iterable[torch.Tag]:
    return getattr(func, "tags", ())  # which a higher-order operator lacks


def _follow(tensor: Tensor, norms: set[nn.Module]) -> _Followed:
    return _Followed(tensor, tensor.untyped_storage(), version_of(tensor) or 0, norms)


def _address(tensor: Tensor) -> int:
    """Return where the tensor's storage begins, or 0 if it has no memory of its own."""
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return 0


def _recomputes_the_same(stand_in: StandIn, saved: Tensor) -> bool:
    with without_context():
        storages = stand_in.view.compute().untyped_storage(), saved.untyped_storage()
        return torch.equal(*map(bytes_of, storages))
