"""Shows that a rule computes what a module does, on the example's inputs and on harder ones.

Only copies are run. Where the module allows it they run in float64, so that rounding neither hides
a small difference nor carries a value across the kink of a ReLU.
"""

import contextlib
import inspect
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from .._core.containers import tensors_in
from .._core.torch_private import is_compiled, version_of
from .._rules import outline
from .._rules.ruled import Orders, Proof, Rule, has_hooks_inside, own_class
from .._rules.shipped import LEAST_MODULUS, any_mod_relu
from .inputs import Arguments, Inputs
from .proof import CannotRun, Mismatch, Observations, isolation
from .recognition import Refusal
from .trials import copy_of, is_float, noise_like, perturbed, trials_for, widened, with_nan

# Of the largest value. Even in float64 a module may round some steps to float32.
_TOLERANCES = {torch.float64: 2e-5, torch.float32: 1e-3}
_TOLERANCE_OF_16_BITS = 5e-2
_GRADIENT_SCALE = 1e3  # large, so that a hook which clips gradients shows


def check_can_have_rule(module: nn.Module, inputs: Inputs | None) -> Inputs:
    if has_hooks_inside(module):
        raise Refusal("a module inside it has hooks, which a rule would not run")
    if "forward" in vars(module) or is_compiled(module):
        raise Refusal("its forward was replaced or compiled")
    if any("parametrizations" in member._modules for member in module.modules()):
        raise Refusal("it has parametrisations")
    if any("__init_subclass__" in vars(base) for base in own_class(module).__mro__[:-1]):
        raise Refusal("its class watches for subclasses, and a rule would make one")
    try:
        outline.of_module(module)
    except (TypeError, ValueError) as error:
        raise Refusal(str(error)) from None
    if inputs is None:
        raise Refusal("the example does not call it")
    if inputs.objection:
        raise Refusal(inputs.objection)
    return inputs


def prove(module: nn.Module, rule: Rule, inputs: Inputs) -> Proof:
    """Return the proof, or raise the Refusal of the first trial that fails."""
    calls = {}
    for kind, arguments in inputs.calls.items():
        with isolation(tensors_in(arguments)):
            if rule is any_mod_relu:
                arguments = arguments.map(_away_from_zero)
            calls[kind] = _compare_forms(module, rule, arguments)
            _compare_values(module, rule, arguments)
            # A drop-in before it may lay its output out otherwise than the original did.
            for other in map(arguments.map, (Tensor.contiguous, _channels_last)):
                if (kind := outline.of_arguments(tuple(other))) not in calls:
                    with contextlib.suppress(CannotRun):
                        calls[kind] = _compare_forms(module, rule, other)
    return Proof(rule, outline.of_module(module), calls)


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 2 else x


def is_one_call_on_parts(module: nn.Module, arguments: Arguments) -> bool:
    with contextlib.suppress(Exception), isolation(tensors_in(arguments)):
        args, kwargs = arguments.map(lambda x: x.detach().requires_grad_().clone())
        last = own_forward(copy_of(module), *args, **kwargs).grad_fn
        first = last.next_functions[0][0].next_functions[0][0]
        return (first.name(), last.name()) == ("ViewAsRealBackward0", "ViewAsComplexBackward0")
    return False


def own_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return own_class(module).forward(module, *args, **kwargs)


def _away_from_zero(z: Tensor) -> Tensor:
    """Near zero, other libraries' modReLUs have arbitrary phases."""
    return torch.where(z.abs() < 10 * LEAST_MODULUS, noise_like(z), z)


def _attempt(function: Rule, action: Callable[[], Any]) -> Any:
    try:
        return action()
    except Refusal:
        raise
    except Exception as error:
        culprit = "it" if function is own_forward else "the rule"
        raise CannotRun(f"{culprit} fails on a probe: {type(error).__name__}: {error}") from None


def _compare_forms(module: nn.Module, rule: Rule, arguments: Arguments) -> Orders:
    """Compare one forward as the example ran it, and return how the module lays out its output."""

    def run(function: Rule) -> tuple[Observations, Any, list[Any]]:
        duplicate, given = copy_of(module), arguments.map(Tensor.clone)
        torch.default_generator.manual_seed(0)
        with torch.no_grad():
            leaves, structure = tree_flatten(function(duplicate, *given.args, **given.kwargs))
        inputs = {x.untyped_storage().data_ptr() for x in tensors_in(given)}
        forms = [
            (y.dtype, y.shape, y.untyped_storage().data_ptr() in inputs)
            if isinstance(y, Tensor)
            else y
            for y in leaves
        ]
        writes = [version_of(x) for x in tensors_in(given)]
        return (
            {f"output {k}": y for k, y in enumerate(tensors_in(leaves))},
            (structure, forms, writes),
            leaves,
        )

    found, found_form, _ = _attempt(rule, partial(run, rule))
    expected, form, leaves = _attempt(own_forward, partial(run, own_forward))
    if found_form != form:
        raise Mismatch("the rule's output has another type, dtype or shape, or it works in place")
    # Only a coarse check, which spares most rules that do not fit the other trials.
    with contextlib.suppress(CannotRun):
        nudged = arguments.map(_nudged)
        _check_agreement(expected, found, lambda: _outputs(module, nudged), "the example", 0.1)
    return [outline.order_of(y) if isinstance(y, Tensor) else None for y in leaves]


def _outputs(module: nn.Module, arguments: Arguments, function: Rule = own_forward) -> Observations:
    given = arguments.map(Tensor.clone)
    with torch.no_grad():
        output = _attempt(
            function,
            lambda: function(copy_of(module, _is_wide(given)), *given.args, **given.kwargs),
        )
    return {f"output {k}": y for k, y in enumerate(tensors_in(output))}


def _is_wide(arguments: Arguments) -> bool:
    return any(x.dtype.to_real() == torch.float64 for x in tensors_in(arguments) if is_float(x))


def _runs(module: nn.Module, rule: Rule, arguments: Arguments) -> bool:
    with contextlib.suppress(CannotRun):
        return bool(_outputs(module, arguments, rule) and _outputs(module, arguments))
    return False


def _compare_values(module: nn.Module, rule: Rule, arguments: Arguments) -> None:
    fits = partial(_runs, module, rule)
    if fits(wide := arguments.map(widened)):
        arguments = wide
    dtypes = [x.dtype.to_real() for x in tensors_in(arguments) if is_float(x)]
    tolerance = max((_TOLERANCES.get(d, _TOLERANCE_OF_16_BITS) for d in dtypes), default=1e-3)
    for number, (title, trial, spread) in enumerate(trials_for(arguments, fits)):
        if rule is any_mod_relu:
            trial = trial.map(_away_from_zero)
        changed = perturbed(copy_of(module, _is_wide(trial)), number // 2, spread * (-1) ** number)
        expected, found = (_observe(changed, each, trial) for each in (own_forward, rule))
        again = partial(_observe, changed, own_forward, trial.map(_nudged))
        _check_agreement(expected, found, again, f"{title}, with other parameters", tolerance)
    if fits(trial := with_nan(arguments)):
        expected, found = (_outputs(module, trial, each) for each in (own_forward, rule))
        _check_agreement(expected, found, lambda: expected, "input with NaN", tolerance)


def _observe(module: nn.Module, function: Rule, arguments: Arguments) -> Observations:
    """Everything that a training step and then an eval step give or change."""

    def step(mode: str) -> Observations:
        duplicate.train(mode == "training")
        leaves = arguments.map(lambda x: x.detach().requires_grad_(is_float(x)))
        given = leaves.map(Tensor.clone)
        before, draws = _records(duplicate), _generators(given)
        outputs = tensors_in(function(duplicate, *given.args, **given.kwargs))
        if function is own_forward and _records(duplicate) != before:
            raise Refusal("it records something in forward")
        if function is own_forward and _generators(given) != draws:
            raise Refusal("it draws random numbers")
        with torch.no_grad():
            given = arguments.map(Tensor.clone)
            inferred = tensors_in(function(copy_of(duplicate), *given.args, **given.kwargs))
        seen = {f"output {k}": y.detach() for k, y in enumerate(outputs)}
        seen |= {f"output {k} under no_grad": y for k, y in enumerate(inferred)}
        wanted = {f"input {k}": x for k, x in enumerate(tensors_in(leaves))}
        wanted |= dict(duplicate.named_parameters())
        wanted = {name: tensor for name, tensor in wanted.items() if tensor.requires_grad}
        torch.default_generator.manual_seed(1)
        terms = [
            (y * noise_like(y.detach(), _GRADIENT_SCALE)).real.sum() for y in outputs if is_float(y)
        ]
        loss = sum(terms, torch.zeros((), requires_grad=True))
        gradients = torch.autograd.grad(loss, list(wanted.values()), materialize_grads=True)
        seen |= {f"gradient of {name}": g for name, g in zip(wanted, gradients, strict=True)}
        for name, tensor in (*duplicate.named_buffers(), *duplicate.named_parameters()):
            seen[name] = tensor.detach().clone()
        for member in duplicate.modules():  # some leave this step's graph on their buffers
            member._buffers.update(
                {k: b.detach() for k, b in member._buffers.items() if b is not None}
            )
        return {f"{name} in {mode}": value for name, value in seen.items()}

    duplicate = copy_of(module)
    return _attempt(function, lambda: step("training") | step("eval"))  # type: ignore[no-any-return]


def _records(module: nn.Module) -> list[Any]:
    """Describe where a forward could leave something, apart from parameters and buffers."""
    places = []
    for member in module.modules():
        kind, state = type(member), {**member._parameters, **member._buffers}
        own = {k: v for k, v in outline.attributes_of(member).items() if k not in state}
        places += [own, dict(vars(kind))]
        if inspect.isfunction(forward := inspect.unwrap(kind.forward)):
            places += map(dict, inspect.getclosurevars(forward)[:2])

    def identity(value: Any) -> Any:
        return (id(value), version_of(value)) if isinstance(value, Tensor) else type(value)

    return [outline.of_setting(place, identity) for place in places]


def _generators(arguments: Arguments) -> list[Any]:
    devices = {x.device for x in tensors_in(arguments) if x.is_cuda}
    states = torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)
    numpy_state: Any = np.random.get_state()
    return [
        random.getstate(),
        numpy_state[1].tobytes(),
        numpy_state[2],
        *(s.numpy().tobytes() for s in states),
    ]


def _nudged(x: Tensor) -> Tensor:
    """Change it by about one rounding of float32."""
    return x * (1 + 2e-7 * torch.randn(x.shape, dtype=torch.float64)).to(x) if is_float(x) else x


def _check_agreement(
    expected: Observations,
    found: Observations,
    nudged: Callable[[], Observations],
    title: str,
    tolerance: float,
) -> None:
    """Allow for what rounding does to the module itself. Where that gives NaN, anything will do."""

    def largest(values: Tensor, where: Tensor) -> float:
        return float(values[where].abs().max()) if where.any() else 0.0

    again = None
    for label, value in expected.items():
        if label not in found or found[label].shape != value.shape:
            raise Mismatch(f"the rule's {label} has another shape on {title}")
        value, counts = widened(value * 1.0), value.isfinite()
        error = largest(found[label] * 1.0 - value, counts)
        allowed = tolerance * largest(value, counts) + 1e-12
        if not error <= allowed:
            again = again or nudged()
            allowed += 10 * largest(again[label] * 1.0 - value, counts & again[label].isfinite())
        if not error <= allowed:
            raise Mismatch(f"the rule's {label} differs on {title}")
