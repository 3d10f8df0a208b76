"""Finds the rule that computes a module's function, and the calls for which it does."""

import inspect
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core.call import LAST
from ..._core.checks import is_distributed
from ..._core.collectives import GroupHandle
from .calls import Call, Signature
from .closed_world import Step
from .compare import Case, compare, steps_of
from .guard import is_plain
from .guesses import calls_of, is_small, library_norms
from .rules import Rule, library_rule, shipped_rules, tensors_of
from .trial import Failure, twin_of

NO_RULE_FITS = "no rule of ours fits its state and its calls"


class Match(NamedTuple):
    """A rule, with the cases in which it has been compared."""

    rule: Rule
    # By Signature, as a plain tuple, which the compiler of torch 2.11 needs. Training mode's first.
    cases: dict[tuple[Any, ...], list[Case]]

    def case_for(self, module: nn.Module, signature: Any, x: Tensor) -> Case | str:
        """Return the case that covers a call, or else say why none does."""
        miss = None
        cases = self.cases.get(signature, [])
        for case in cases if module.training else cases[::-1]:
            problem = case.guard.change(module)
            for axis, size in case.fixed_sizes:
                if x.shape[axis] != size:
                    problem = f"axis {axis} of its input has another size than {size}"
            if problem is None:
                return case
            miss = miss or problem
        return miss or f"it was not compared on such a call, of {x.ndim} axes"

    def change(self, module: nn.Module) -> str | None:
        """Name something that keeps a case from holding, whichever mode the module is in."""
        cases = itertools.chain(*self.cases.values())
        return next(
            filter(None, (case.guard.change(module, in_any_mode=True) for case in cases)), None
        )


class Finder:
    """Remembers its findings, so that a model's equal layers are compared only once."""

    def __init__(self) -> None:
        self._found: dict[Hashable, Match | str] = {}

    def find(
        self, module: nn.Module, examples: Sequence[Call], own_rule: Callable[..., Any] | None
    ) -> Match | str:
        """Return a match, or the reason why there is none. `examples` have no free axes."""
        if objection := _objection_to(module):
            return objection
        key = _outline(module), tuple(examples), id(own_rule)
        found = self._found.get(key)
        if found is None or (isinstance(found, Match) and found.change(module)):
            search = _Search(
                twin_of(module, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta")),
                examples,
                own_rule,
            )
            # A new thread has none of the caller's modes, autocast, default device or hooks.
            with ThreadPoolExecutor(1) as thread, torch.random.fork_rng(devices=[]):
                found = self._found[key] = thread.submit(search.run).result()
        return found.change(module) or found if isinstance(found, Match) else found


def _objection_to(module: nn.Module) -> str | None:
    tensors = tensors_of(module).values()
    if "forward" in vars(module):
        return "its forward was replaced on the instance"
    forward = inspect.getattr_static(module, "forward")
    if not inspect.isfunction(forward) or forward is nn.Module.forward:
        return "it has no forward that is a plain method"
    if "parametrizations" in module._modules or any(map(is_distributed, tensors)):
        return "it is parametrised or sharded, which has to come after converting"
    if hasattr(type(module), "_sync") or not isinstance(
        vars(module).get("_sync"), GroupHandle | None
    ):
        return "it has an attribute _sync, a name that we need"
    if any(map(nn.parameter.is_lazy, tensors)):
        return "its parameters are not initialised yet"
    if any(isinstance(member, nn.SyncBatchNorm) for member in module.modules()):
        return "its real norms synchronise themselves"
    if _has_own(type(module), "__init_subclass__") or _has_own(
        type(type(module)), "__new__", "__init__"
    ):
        return "its class watches for subclasses, and converting would make one"
    return None


def _has_own(kind: type, *names: str) -> bool:
    bases = [base for base in kind.__mro__ if base.__module__ not in sys.stdlib_module_names]
    return any(name in vars(base) for base in bases for name in names)


def _outline(module: nn.Module) -> Any:
    """Describe a module well enough that equal descriptions usually get the same finding."""

    def of(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.shape
        if isinstance(value, dict):
            return tuple((repr(key), of(item)) for key, item in value.items() if not is_plain(item))
        if isinstance(value, nn.Module):
            return (
                type(value),
                of(vars(value)),
                repr([v for v in vars(value).values() if is_plain(v)]),
            )
        return id(value) if callable(value) else type(value)

    return of(module)


class _Search:
    """Takes the first rule that agrees on a call, for all the calls on which it does."""

    def __init__(self, module: nn.Module, examples: Sequence[Call], own_rule: Any) -> None:
        self._module, self._examples, self._own_rule = module, examples, own_rule
        self._failures = [Failure(NO_RULE_FITS, -1)]
        self._steps: dict[Call, list[tuple[str, Step]] | None] = {}

    def run(self) -> Match | str:
        match = None
        for rule, call in self._proposals():
            if match is None:
                if self._examples and not any(_covers(call, each) for each in self._examples):
                    continue
            elif (
                (rule.name, rule.norm) != (match.rule.name, match.rule.norm)
                or any(_covers(case.call, call) for case in match.cases.get(call.signature, ()))
                or self._is_rare(rule, call)
            ):
                continue
            if cases := self._cases(match.rule if match else rule, call):
                match = match or Match(rule, {})
                match.cases[tuple(call.signature)] = [
                    cases[0],
                    *match.cases.get(call.signature, ()),
                    cases[1],
                ]
        return match or str(max(self._failures, key=lambda failure: failure.progress))

    def _proposals(self) -> Iterator[tuple[Rule, Call]]:
        module, examples = self._module, self._examples
        norms = [] if self._own_rule else list(library_norms(module))
        # The axis of the parts may be one of an example's. Five axes have the largest probes.
        shown = [example.signature.ndim - extra for example in examples for extra in (0, 1)]
        for ndim in dict.fromkeys([*shown, 4, 3, 2, 5]):
            for name, norm in norms:
                yield from ((library_rule(name, norm), call) for call in calls_of(norm, ndim))
        for example in examples if self._own_rule or is_small(module) else ():
            call = next(filter(self._steps_of, _generalisations(example)), None)
            if call is not None and self._own_rule:
                yield Rule("your rule", self._own_rule, is_vouched=True), call
            elif call is not None and call.signature == Signature("", call.signature.ndim, True):
                yield from ((rule, call) for rule in shipped_rules(module, self._steps[call] or []))

    def _cases(self, rule: Rule, call: Call) -> list[Case]:
        try:
            modes = (True, False) if self._steps_of(call) else ()
            return [compare(self._module, rule, call, training) for training in modes]
        except Failure as failure:
            self._failures.append(failure)
            return []

    def _steps_of(self, call: Call) -> list[tuple[str, Step]] | None:
        if call not in self._steps:
            try:
                self._steps[call] = steps_of(self._module, call, self._own_rule is not None)
            except Failure as failure:
                self._steps[call] = None
                self._failures.append(failure)
            else:  # what other calls failed on does not matter any more
                self._failures.append(Failure(NO_RULE_FITS, 1))
        return self._steps[call]

    def _is_rare(self, rule: Rule, call: Call) -> bool:
        """Tell whether it has five complex axes, which nothing suggests that the module gets."""
        is_shown = any(_covers(call, example) for example in self._examples)
        if rule.norm is None or is_shown or "3d" in type(self._module).__name__.lower():
            return False
        return call.signature.ndim - (rule.norm.style.layout == LAST) > 4


def _covers(general: Call, call: Call) -> bool:
    pairs = zip(general.sizes, call.sizes, strict=False)
    return general.signature == call.signature and all(a in (None, b) for a, b in pairs)


def _generalisations(example: Call) -> Iterator[Call]:
    """Free the example's axes: first all, and then fewer. The batch's is always free."""
    axes = range(len(example.sizes) - 1, 0, -1)
    for count in range(min(len(axes), 3) + 1):
        for fixed in itertools.combinations(axes, count):
            sizes = [size if axis in fixed else None for axis, size in enumerate(example.sizes)]
            yield Call(example.signature, tuple(sizes))
