"""Runs a forward or a rule at one generic point. Only twins of the module are run, in float64."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._drop_ins.library_norm import member_at
from .calls import Call, Sizes, arguments_for
from .closed_world import ClosedWorld
from .rules import Rule, tensors_of

_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43)
Function = Callable[[nn.Module, tuple[Any, ...]], Any]  # given a twin and its arguments


class Probe(NamedTuple):
    """A generic point, at which the two are compared."""

    spread: float  # of the input
    gain: float  # of the parameters
    batches_seen: int
    momentum: float
    eps: float
    has_zeros: bool = False


class Failure(Exception):
    """Why a rule does not serve a call. The one that got furthest has the most telling reason."""

    def __init__(self, reason: str, *progress: int) -> None:
        super().__init__(reason)
        self.progress = progress


class Trial:
    """One probe's input, and the ways to run a function on it."""

    def __init__(
        self, module: nn.Module, call: Call, number: int, probe: Probe, live: tuple[str, ...]
    ) -> None:
        self._module, self.call, self._probe, self._live = module, call, probe, live
        self._generator = torch.Generator().manual_seed(number)
        self._primes = _primes_for(module, call.sizes, skips=int(number == 1))
        self._kwargs = dict(call.signature.keywords)
        self.parts = self._draw()
        if probe.has_zeros:  # of both signs, as a mask leaves them
            is_kept = torch.rand(self.parts[0].shape, generator=self._generator) < 0.5
            self.parts = [x * is_kept for x in self.parts]

    def _draw(self) -> list[Tensor]:
        signature, primes = self.call.signature, iter(self._primes)
        shape = [size or next(primes) for size in self.call.sizes]
        parts = range(2 if signature.box else 1)
        return [
            self._probe.spread * noise(shape, signature.is_complex, self._generator) for _ in parts
        ]

    def forward_in(self, world: ClosedWorld, twin: nn.Module, args: tuple[Any, ...]) -> Any:
        return world.run(twin, args, self._kwargs, self._primes)

    def rule_in(self, rule: Rule, twin: nn.Module, args: tuple[Any, ...]) -> Any:
        try:
            return rule.compute(twin, *args, **self._kwargs)
        except Exception as error:
            reason = f"{rule.name} fails on a probe: {type(error).__name__}: {error}"
            raise Failure(reason.splitlines()[0], 2) from None

    def run(self, function: Function, twin: nn.Module, change: Any = Tensor.clone) -> Any:
        parts = [change(x).clone() for x in self.parts]
        return function(twin, arguments_for(self.call.signature, parts))

    def generic_state(self, by_rule: Function | None, training: bool) -> nn.Module:
        """Make a twin with valid running statistics, by one step of the rule, and else noise."""

        def zeros(t: Tensor) -> Tensor:
            dtype = torch.promote_types(t.dtype, torch.float64) if is_float(t) else t.dtype
            return torch.zeros(t.shape, dtype=dtype)

        twin, probe = twin_of(self._module, zeros), self._probe
        for member in twin.modules():
            vars(member)["training"] = True
            for name in self._live:
                if isinstance(inspect.getattr_static(member, name, None), float):
                    vars(member)[name] = probe.momentum if name == "momentum" else probe.eps
        if by_rule is not None and list(twin.buffers()):
            by_rule(twin, arguments_for(self.call.signature, self._draw()))
        for member in twin.modules():
            vars(member)["training"] = training
        generator = torch.Generator().manual_seed(100)  # so that opposite gains show both signs
        for tensor in tensors_of(twin).values():
            if not is_float(tensor):
                tensor.copy_(torch.tensor(probe.batches_seen))
            elif not tensor.any():
                tensor.copy_(probe.gain * noise(tensor.shape, tensor.is_complex(), generator))
        return twin

    def differentiable(self, state: nn.Module) -> tuple[nn.Module, dict[str, Tensor]]:
        """Return a twin, and its tensors that are no buffers."""
        twin = twin_of(state, Tensor.clone)
        return twin, {
            ".".join((*path, name)): tensor
            for (path, name), tensor in tensors_of(twin).items()
            if is_float(tensor) and name not in member_at(twin, path)._buffers
        }


def twin_of(module: nn.Module, fill: Callable[[Tensor], Tensor]) -> nn.Module:
    """Make a shallow copy with other tensors. It shares the settings, which nothing writes to."""

    def twin(value: Any) -> Any:
        return fill(value) if isinstance(value, Tensor) else value

    duplicate = object.__new__(type(module))
    own = vars(duplicate)
    own.update({name: twin(value) for name, value in vars(module).items()})
    own["_parameters"] = {name: twin(value) for name, value in module._parameters.items()}
    own["_buffers"] = {name: twin(value) for name, value in module._buffers.items()}
    own["_modules"] = {
        name: None if child is None else twin_of(child, fill)
        for name, child in module._modules.items()
    }
    return duplicate


def _primes_for(module: nn.Module, sizes: Sizes, skips: int) -> list[int]:
    """Choose a size for each free axis that divides no fixed size."""
    fixed = [*filter(None, sizes), *(n for t in tensors_of(module).values() for n in t.shape if n)]
    primes = [prime for prime in _PRIMES if all(size % prime for size in fixed)]
    return primes[skips:][: sizes.count(None)]


def noise(shape: Any, is_complex: bool, generator: torch.Generator) -> Tensor:
    """Draw values with a mean, whose parts are correlated."""
    u, v = torch.randn(2, *shape, dtype=torch.float64, generator=generator)
    return torch.complex(u + 0.5, 0.5 * u + v - 0.25) if is_complex else u + 0.5 * v + 0.3


def is_float(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()
