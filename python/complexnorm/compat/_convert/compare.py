"""Compares a forward, as the closed world runs it, with a rule."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.checks import tensors_in
from .._drop_ins.library_norm import Path, member_at
from .calls import Call, arguments_for
from .closed_world import POLAR, ClosedWorld, Refusal, Step
from .guard import Guard
from .guesses import Habits, habits_of
from .rules import Rule, tensors_of
from .trial import Failure, Function, Probe, Trial, is_float, noise, twin_of

# Of the largest value. A probe's eps is at least 1e-3 of its variance, which bounds the condition
# of a covariance, and keeps rounding far below this.
_TOLERANCE = 1e-9
_OF_EVERY_MODULE = set(dir(nn.Module())) - {"training", "forward"}


_PROBES = (
    Probe(1, 1, 0, 0.6, 0.3),
    Probe(1, -1, 3, 0.25, 1e-2),
    Probe(1e-6, 1e-2, 1000, 0.01, 1e-14),
    Probe(1e5, 1e4, 10**9, 0.9, 1e7),
)
_WITH_ZEROS = (Probe(1, 1, 0, 0.5, 0.3, True), Probe(1, -1, 0, 0.5, 0.3, True))


@dataclass(frozen=True, slots=True)
class Case:
    """The rule computes the forward's function on such calls, for as long as the guard holds."""

    call: Call
    fixed_sizes: tuple[tuple[int, int], ...]  # the call's axes that are not free, with their sizes
    guard: Guard
    habits: Habits


def steps_of(module: nn.Module, call: Call, is_vouched: bool) -> list[tuple[str, Step]]:
    """Run the forward once, to see whether it takes such a call and what it does with it."""
    world, trial = ClosedWorld(Guard(()), is_vouched), Trial(module, call, 0, _PROBES[0], ())
    with _as_failure(world):
        trial.run(partial(trial.forward_in, world), trial.generic_state(None, module.training))
    return world.steps


def compare(module: nn.Module, rule: Rule, call: Call, training: bool) -> Case:
    """Raise a Failure, unless the rule equals the forward for all sizes of the free axes."""
    world = ClosedWorld(guard := Guard(rule.live), rule.is_vouched, rule.floor)
    title = rule.name if training else f"{rule.name} in eval mode"
    for number, probe in enumerate(_PROBES + _WITH_ZEROS):
        if number == len(_PROBES):  # zeros are no generic points, so they must not count here
            for (_, name), reached in world.pieces.items():
                if not all(reached):
                    raise Failure(f"no probe reaches every side of its {name}", 4)
            if not any(name in POLAR for name, _ in world.steps):
                break
        trial = Trial(module, call, number, probe, rule.live)
        forward, by_rule = partial(trial.forward_in, world), partial(trial.rule_in, rule)
        state = trial.generic_state(by_rule, training)
        with _as_failure(world):
            expected = _observe(trial, forward, state)
        _check_agreement(title, expected, _observe(trial, by_rule, state), number, probe.has_zeros)

    for path, name in _attributes_read(by_rule, trial, state):
        guard.note(member_at(state, path), path, name)
    fixed_sizes = tuple((axis, size) for axis, size in enumerate(call.sizes) if size)
    return Case(call, fixed_sizes, guard, habits_of(world, trial, state, by_rule))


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
    title: str, expected: dict[str, Any], found: dict[str, Any], number: int, has_zeros: bool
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
            raise Failure(f"its {label} differs from that of {title}", 3, number, place)


def _agree(theirs: Tensor, ours: Tensor) -> bool:
    if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
        return False
    if not is_float(theirs) or theirs.numel() == 0:
        return torch.equal(theirs, ours)
    return bool((theirs - ours).abs().max() <= _TOLERANCE * theirs.abs().max() < torch.inf)


def _attributes_read(by_rule: Function, trial: Trial, state: nn.Module) -> list[tuple[Path, str]]:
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


def _observe(trial: Trial, function: Function, state: nn.Module) -> dict[str, Any]:
    """Collect all that one call gives or changes."""
    twin, leaves = trial.differentiable(state)
    inputs = {f"input {k}": x.clone() for k, x in enumerate(trial.parts)}
    leaves = {name: leaf.requires_grad_() for name, leaf in {**inputs, **leaves}.items()}
    given = [x.clone() for x in inputs.values()]
    output = function(twin, arguments_for(trial.call.signature, given))
    if not all(map(torch.equal, given, trial.parts)):
        raise Failure("it overwrites its input, or its rule does", 2)

    outputs = tensors_in(output)
    generator = torch.Generator().manual_seed(200)  # with the input's, a norm's gradient is 0
    loss = torch.zeros((), requires_grad=True)
    for y in outputs:
        loss = loss + (y * noise(y.shape, y.is_complex(), generator)).real.sum()
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return {
        "type of output": (type(output), len(outputs)),
        **{f"output {k}" if k else "output": y.detach() for k, y in enumerate(outputs)},
        **{f"gradient of {name}": g for name, g in zip(leaves, gradients, strict=True)},
        **{".".join((*path, name)): t.detach() for (path, name), t in tensors_of(twin).items()},
    }
