"""Compares a forward, as the closed world runs it, with a rule. Only copies are run, in float64."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core.containers import tensors_in
from .._drop_ins.library_norm import Path, member_at
from .calls import Call, Sizes, arguments_for
from .closed_world import ClosedWorld, Refusal, Step
from .guard import Guard
from .operations import POLAR
from .rules import Rule, tensors_of

# Of the largest value. A probe's eps is at least 1e-3 of its variance, which bounds the condition
# of a covariance, and keeps rounding far below this.
_TOLERANCE = 1e-9
_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43)
_F16, _BF16, _F32, _F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
# Of the input, and of the state.
_PRECISIONS = [(_F32, _F32), (_F64, _F64), (_F32, _F64), (_F64, _F32)]
_PRECISIONS += [pair for low in (_F16, _BF16) for pair in ((low, low), (low, _F32), (_F32, low))]
_OF_EVERY_MODULE = set(dir(nn.Module())) - {"training", "forward"}


class Probe(NamedTuple):
    """A generic point, at which the two are compared."""

    spread: float  # of the input
    gain: float  # of the parameters
    count: int  # of batches seen
    momentum: float
    eps: float
    has_zeros: bool = False


_PROBES = (
    Probe(1, 1, 0, 0.6, 0.3),
    Probe(1, -1, 3, 0.25, 1e-2),
    Probe(1e-6, 1e-2, 1000, 0.01, 1e-14),
    Probe(1e5, 1e4, 10**9, 0.9, 1e7),
)
_WITH_ZEROS = (Probe(1, 1, 0, 0.5, 0.3, True), Probe(1, -1, 0, 0.5, 0.3, True))


@dataclass(frozen=True, slots=True)
class Case:
    """The rule computes the forward's function on calls of one kind, while the guard holds."""

    call: Call
    guard: Guard
    fixed_sizes: tuple[tuple[int, int], ...]  # axes with their sizes
    # What a caller may rely on, besides the values.
    first_tensor: tuple[Path, str] | None  # a parameter, or else a buffer
    output_dtypes: dict[tuple[torch.dtype, torch.dtype | None], torch.dtype]  # by input's and its
    copies_input: bool  # as the forward's backward does not need it, and the rule's does
    is_contiguous: dict[bool, bool]  # the output, by whether a strided input is channels-last


class Failure(Exception):
    """Why a rule does not serve a call. The one that got furthest has the most telling reason."""

    def __init__(self, reason: str, *progress: int) -> None:
        super().__init__(reason)
        self.progress = progress


def steps_of(module: nn.Module, call: Call, is_vouched: bool) -> list[tuple[str, Step]]:
    """Run the forward once, to see whether it takes such a call and what it does with it."""
    world, trial = ClosedWorld(Guard(()), is_vouched), _Trial(module, call, 0, _PROBES[0], ())
    with _as_failure(world):
        trial.run(partial(trial.forward_in, world), trial.generic_state(None, module.training))
    return world.steps


def compare(module: nn.Module, rule: Rule, call: Call, training: bool) -> Case:
    """Raise a Failure, unless the rule equals the forward for all sizes of the free axes."""
    world = ClosedWorld(guard := Guard(rule.live), rule.is_vouched, rule.floor)
    for number, probe in enumerate(_PROBES + _WITH_ZEROS):
        if number == len(_PROBES):  # zeros are no generic points, so they must not count here
            for (_, name), reached in world.pieces.items():
                if not all(reached):
                    raise Failure(f"no probe reaches every side of its {name}", 4)
            if not any(name in POLAR for name, _ in world.steps):
                break
        trial = _Trial(module, call, number, probe, rule.live)
        forward, by_rule = partial(trial.forward_in, world), partial(trial.rule_in, rule)
        state = trial.generic_state(by_rule, training)
        with _as_failure(world):
            expected = trial.observe(forward, state)
        _check_agreement(rule, expected, trial.observe(by_rule, state), number, probe.has_zeros)

    for path, name in _attributes_read(by_rule, trial, state):
        guard.note(member_at(state, path), path, name)
    return _case(world, trial, state, by_rule)


@contextlib.contextmanager
def _as_failure(world: ClosedWorld) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Failure(str(refusal), 0, len(world.steps), 1) from None
    except Failure:
        raise
    except Exception as error:
        reason = f"it fails on a probe: {type(error).__name__}: {error}"
        raise Failure(reason.splitlines()[0], 0, len(world.steps), 0) from None


def _check_agreement(
    rule: Rule, expected: dict[str, Any], found: dict[str, Any], number: int, has_zeros: bool
) -> None:
    for place, (label, theirs) in enumerate(expected.items()):
        if label == "type of output":
            agrees = theirs == found[label]
        elif has_zeros and not label.startswith("output"):
            continue  # at 0 the original's gradients are arbitrary
        else:
            ours = found[label]
            if has_zeros:  # where the original gives NaN, ours is deliberately finite
                theirs = theirs.where(theirs.isfinite(), ours)
            agrees = _agree(theirs, ours)
        if not agrees:
            raise Failure(f"its {label} differs from that of {rule.name}", 3, number, place)


def _agree(theirs: Tensor, ours: Tensor) -> bool:
    if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
        return False
    if not _is_float(theirs) or theirs.numel() == 0:
        return torch.equal(theirs, ours)
    return bool((theirs - ours).abs().max() <= _TOLERANCE * theirs.abs().max() < torch.inf)


def _attributes_read(by_rule: Any, trial: "_Trial", state: nn.Module) -> list[tuple[Path, str]]:
    """Run the rule once more, on modules that record which of their attributes are read."""
    read: list[tuple[Path, str]] = []

    def record(module: Any, path: Path) -> None:
        def __getattribute__(self: nn.Module, name: str) -> Any:
            read.append((path, name))
            return object.__getattribute__(self, name)

        for name, child in module._modules.items():
            if child is not None:
                record(child, (*path, name))
        module.__class__ = type(
            "Recording", (type(module),), {"__getattribute__": __getattribute__}
        )

    record(twin := twin_of(state, Tensor.clone), ())
    trial.run(by_rule, twin)
    return [(path, name) for path, name in dict.fromkeys(read) if name not in _OF_EVERY_MODULE]


def _case(world: ClosedWorld, trial: "_Trial", state: nn.Module, by_rule: Any) -> Case:
    """See what the forward does with other strides and precisions, and what its backward needs."""
    forward = partial(trial.forward_in, world)
    copies_input = any(
        trial.saves_input(by_rule, state, order, of_input)
        > trial.saves_input(forward, state, order, of_input)
        for order in (Tensor.clone, _transposed)
        for of_input in (True, False)
    )

    def output_for(change_input: Any, change_state: Any = Tensor.clone) -> list[Tensor]:
        with contextlib.suppress(Exception):  # what the forward refuses, nobody relies on
            return tensors_in(trial.run(forward, twin_of(state, change_state), change_input))
        return []

    is_contiguous = {
        is_channels_last: all([y.is_contiguous() for y in output_for(order)] or [False])
        for is_channels_last, order in ((True, _channels_last), (False, _transposed))
    }
    world.widens, is_complex = False, trial.call.signature.is_complex
    floats = {place: t for place, t in tensors_of(state).items() if _is_float(t)}
    read = [(path, name) for path, reads in world.guard.members.items() for name in reads.tensors]
    places = sorted(
        filter(floats.__contains__, read), key=lambda at: at[1] in member_at(state, at[0])._buffers
    )
    output_dtypes = {}
    for of_input, of_state in _PRECISIONS:
        if is_complex and of_input.itemsize == 2:
            continue
        output = output_for(partial(_in_precision, of_input), partial(_in_precision, of_state))
        key = (
            _dtype(of_input, is_complex),
            _dtype(of_state, floats[places[0]].is_complex()) if places else None,
        )
        output_dtypes.setdefault(
            key, _dtype(output[0].dtype.to_real() if output else of_input, is_complex)
        )
    fixed_sizes = tuple((axis, size) for axis, size in enumerate(trial.call.sizes) if size)
    first_tensor = places[0] if places else None
    return Case(
        trial.call,
        world.guard,
        fixed_sizes,
        first_tensor,
        output_dtypes,
        copies_input,
        is_contiguous,
    )


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _transposed(x: Tensor) -> Tensor:
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def _dtype(precision: torch.dtype, is_complex: bool) -> torch.dtype:
    return torch.promote_types(precision, torch.complex64) if is_complex else precision


def _in_precision(precision: torch.dtype, t: Tensor) -> Tensor:
    return t.to(_dtype(precision, t.is_complex()), copy=True) if _is_float(t) else t.clone()


class _Trial:
    """One probe's input, and the ways to run a function on it. Those take a twin and arguments."""

    def __init__(
        self, module: nn.Module, call: Call, number: int, probe: Probe, live: tuple[str, ...]
    ) -> None:
        self._module, self.call, self._probe, self._live = module, call, probe, live
        self._generator = torch.Generator().manual_seed(number)
        self._primes = _primes_for(module, call.sizes, skips=int(number == 1))
        self._kwargs = dict(call.signature.keywords)
        self._parts = self._draw()
        if probe.has_zeros:  # of both signs, as a mask leaves them
            is_kept = torch.rand(self._parts[0].shape, generator=self._generator) < 0.5
            self._parts = [x * is_kept for x in self._parts]

    def _draw(self) -> list[Tensor]:
        signature, primes = self.call.signature, iter(self._primes)
        shape = [size or next(primes) for size in self.call.sizes]
        parts = range(2 if signature.box else 1)
        return [
            self._probe.spread * _noise(shape, signature.is_complex, self._generator) for _ in parts
        ]

    def forward_in(self, world: ClosedWorld, twin: nn.Module, args: tuple[Any, ...]) -> Any:
        return world.run(twin, args, self._kwargs, self._primes)

    def rule_in(self, rule: Rule, twin: nn.Module, args: tuple[Any, ...]) -> Any:
        try:
            return rule.compute(twin, *args, **self._kwargs)
        except Exception as error:
            reason = f"{rule.name} fails on a probe: {type(error).__name__}: {error}"
            raise Failure(reason.splitlines()[0], 2) from None

    def run(self, function: Any, twin: nn.Module, change: Any = Tensor.clone) -> Any:
        parts = [change(x).clone() for x in self._parts]
        return function(twin, arguments_for(self.call.signature, parts))

    def generic_state(self, by_rule: Any, training: bool) -> nn.Module:
        """Make a twin with valid running statistics, by one step of the rule, and else noise."""

        def zeros(t: Tensor) -> Tensor:
            dtype = torch.promote_types(t.dtype, torch.float64) if _is_float(t) else t.dtype
            return torch.zeros(t.shape, dtype=dtype)

        twin, probe = twin_of(self._module, zeros), self._probe
        for member in twin.modules():
            vars(member)["training"] = True
            for name in self._live:
                if isinstance(vars(member).get(name), float):
                    vars(member)[name] = probe.momentum if name == "momentum" else probe.eps
        if by_rule is not None and list(twin.buffers()):
            by_rule(twin, arguments_for(self.call.signature, self._draw()))
        for member in twin.modules():
            vars(member)["training"] = training
        generator = torch.Generator().manual_seed(100)  # so that opposite gains show both signs
        for tensor in tensors_of(twin).values():
            if not _is_float(tensor):
                tensor.copy_(torch.tensor(probe.count))
            elif not tensor.any():
                tensor.copy_(probe.gain * _noise(tensor.shape, tensor.is_complex(), generator))
        return twin

    def _differentiable(self, state: nn.Module) -> tuple[nn.Module, dict[str, Tensor]]:
        """Return a twin, and its tensors that are no buffers."""
        twin = twin_of(state, Tensor.clone)
        return twin, {
            ".".join((*path, name)): tensor
            for (path, name), tensor in tensors_of(twin).items()
            if _is_float(tensor) and name not in member_at(twin, path)._buffers
        }

    def observe(self, function: Any, state: nn.Module) -> dict[str, Any]:
        """Collect all that one call gives or changes."""
        twin, leaves = self._differentiable(state)
        inputs = {f"input {k}": x.clone() for k, x in enumerate(self._parts)}
        leaves = {name: leaf.requires_grad_() for name, leaf in {**inputs, **leaves}.items()}
        given = [x.clone() for x in inputs.values()]
        output = function(twin, arguments_for(self.call.signature, given))
        if not all(map(torch.equal, given, self._parts)):
            raise Failure("it overwrites its input, or its rule does", 2)

        outputs = tensors_in(output)
        generator = torch.Generator().manual_seed(200)  # with the input's, a norm's gradient is 0
        loss = torch.zeros((), requires_grad=True)
        for y in outputs:
            loss = loss + (y * _noise(y.shape, y.is_complex(), generator)).real.sum()
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        return {
            "type of output": (
                type(output),
                len(outputs),
                [y._base is given[0] or y is given[0] for y in outputs],
            ),
            **{"output" + " too" * k: y.detach() for k, y in enumerate(outputs)},
            **{f"gradient of {name}": g for name, g in zip(leaves, gradients, strict=True)},
            **{".".join((*path, name)): t.detach() for (path, name), t in tensors_of(twin).items()},
        }

    def saves_input(self, function: Any, state: nn.Module, order: Any, of_input: bool) -> bool:
        """Tell whether a backward to the input, or to the state, needs the input's memory."""
        twin, leaves = self._differentiable(state)
        for leaf in leaves.values():
            leaf.requires_grad_(not of_input)
        given = [order(x).detach().requires_grad_(of_input).clone() for x in self._parts]
        saved: list[Tensor] = []
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed)
        with hooks, contextlib.suppress(RuntimeError):  # a `view` may refuse these strides
            saved += given
            function(twin, arguments_for(self.call.signature, given))
            del saved[: len(given)]
        memory = {tensor.untyped_storage().data_ptr() for tensor in saved}
        return all(x.untyped_storage().data_ptr() in memory for x in given)


def twin_of(module: nn.Module, fill: Callable[[Tensor], Tensor]) -> nn.Module:
    """Make a shallow copy with other tensors. It shares the settings, which nothing may write to."""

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


def _noise(shape: Any, is_complex: bool, generator: torch.Generator) -> Tensor:
    """Draw values with a mean, whose parts are correlated."""
    u, v = torch.randn(2, *shape, dtype=torch.float64, generator=generator)
    return torch.complex(u + 0.5, 0.5 * u + v - 0.25) if is_complex else u + 0.5 * v + 0.3


def _is_float(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()
