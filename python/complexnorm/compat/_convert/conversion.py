"""`convert` itself: goes through a model, and changes it only once all has been decided."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ..._layers.base import ComplexNorm
from .converted import Conversion, Converted, detach_buffers, our_attributes, unconverted
from .example import Example, calls_in, check_example
from .find import NO_RULE_FITS, Finder, Match
from .guesses import is_small, library_norms, looks_like_complex_norm

Rules = Mapping[type[nn.Module], Callable[..., Any]]
_log = logging.getLogger("complexnorm")


class Row(NamedTuple):
    path: str
    kind: str
    verdict: str
    detail: str = ""  # the name of its rule, or the reason to leave it alone
    is_expected: bool = False  # to be converted, as it looks like a complex norm or has a rule
    has_own_rule: bool = False

    def outcome(self) -> str:
        joint = ", because " if self.verdict == LEFT else " as "
        return self.verdict + (joint + self.detail if self.detail else "")


def convert(
    model: nn.Module,
    *,
    strict: bool = False,
    example: Example | None = None,
    verbose: bool = False,
    rules: Rules | None = None,
) -> nn.Module:
    """Put our kernels under other libraries' complex norms in ``model``.

    A module is converted only if its forward is understood, and agrees with a rule of ours to
    1e-9. It stays the same object, and runs its own forward again if anything that it read changes.

    Args:
        model: Changed in place.
        strict: A module that looks like a complex norm but is left alone gives a warning, and so
            does one of ``rules`` that is not used. With this they raise, and nothing changes.
        example: A tuple of the model's arguments, a dict of its keyword arguments, or a function
            that takes the model and runs it. It shows which calls each module gets, and with it
            activations and further norms are converted too. It runs once in each mode.
        verbose: Print a table of the modules, and of what was done with each.
        rules: ``{cls: function}``, where ``function(module, *args, **kwargs)`` computes the output
            of a module of exactly that class. Each is compared with the module before it is used.

    Returns:
        The model.

    Example:
        >>> from complexPyTorch.complexLayers import ComplexBatchNorm2d
        >>> model = cn.convert(nn.Sequential(ComplexBatchNorm2d(8)))
        >>> isinstance(model[0], ComplexBatchNorm2d), isinstance(model[0], cn.ComplexNorm)
        (True, True)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_example(example)
    rules = _checked_rules(rules, example)
    rows, conversions = _survey(model, example, rules)

    present = set(map(_own_class, model.modules()))
    problems = complaints(rows, unused_rules=[kind for kind in rules if kind not in present])
    if strict and problems:
        raise ValueError("\n".join(["complexnorm.convert changed nothing:", *problems]))
    for problem in problems:
        warnings.warn(f"complexnorm.convert: {problem}", stacklevel=2)
    if verbose:
        print(table(rows))
    elif not problems and all(row.verdict == LEFT for row in rows):
        warnings.warn(
            "complexnorm.convert found no layer that it can convert, and the model has none of "
            "ours." + (" With verbose=True it says why." if rows else ""),
            stacklevel=2,
        )

    for module, conversion in conversions.items():
        module.__class__ = conversion.subclass
        detach_buffers(module)
    for row in rows:
        _log.info("%s (%s) is %s", row.path, row.kind, row.outcome())
    return model


def _survey(
    model: nn.Module, example: Example | None, rules: Rules
) -> tuple[list[Row], dict[nn.Module, Conversion]]:
    """Decide for each module, from the outside in."""
    candidates = [m for m in model.modules() if _own_class(m) in rules or _is_candidate(m)]
    shown = {} if example is None else calls_in(example, model, candidates)
    finder, rows, conversions = Finder(), [], {}
    shared: dict[Any, Conversion] = {}
    settled: set[nn.Module] = set()
    for path, module in model.named_modules():
        if module in settled:
            continue
        row = Row(path or "the model", type(module).__name__, OURS)
        earlier = module._complexnorm if isinstance(module, Converted) else None
        if module not in candidates or (earlier and type(module) is not earlier.subclass):
            if earlier or isinstance(module, ComplexNorm):
                rows.append(row)
                settled.update(module.modules())
            continue

        plain, own_rule = unconverted(module), rules.get(_own_class(module))
        is_expected = own_rule is not None or looks_like_complex_norm(plain)
        calls = shown.get(module, [])
        examples = [call for call in calls if call is not None]
        if earlier:
            examples = list(dict.fromkeys([*earlier.examples, *examples]))
            own_rule = own_rule or earlier.own_rule
        found = finder.find(plain, examples, own_rule)
        if isinstance(found, Match):
            ours = earlier.ours if earlier and earlier.ours else our_attributes(module, found)
            if (key := (id(found), ours)) not in shared:
                shared[key] = Conversion(type(plain), found, examples, own_rule, ours)
            conversions[module] = shared[key]
            rows.append(
                row._replace(verdict=OURS if earlier else CONVERTED, detail=found.rule.name)
            )
            settled.update(module.modules())
        elif (
            is_expected
            or any(library_norms(plain))
            or any(call.signature.is_complex for call in examples)
        ):
            if not examples and found == NO_RULE_FITS:
                found = _why_no_example(example, calls)
            rows.append(Row(row.path, row.kind, LEFT, found, is_expected, own_rule is not None))
    return _without_wrappers(rows), conversions


def _why_no_example(example: Example | None, calls: list[Any]) -> str:
    if example is None:
        return "its state does not tell what it computes, and there is no example"
    if calls:
        return "a rule takes only one tensor or two alike, and plain values"
    return "the example does not call it"


def _without_wrappers(rows: list[Row]) -> list[Row]:
    """A module that is left alone is no loss if it only wraps one that is converted."""
    served = [row.path for row in rows if row.verdict != LEFT]

    def is_wrapper(row: Row) -> bool:
        return any(row.path == "the model" or path.startswith(f"{row.path}.") for path in served)

    return [row for row in rows if row.verdict != LEFT or row.has_own_rule or not is_wrapper(row)]


def _own_class(module: nn.Module) -> type[nn.Module]:
    kind: Any = type_before_parametrizations(module)
    return kind._complexnorm.own_class if issubclass(kind, Converted) else kind  # type: ignore[no-any-return]


def _is_candidate(module: nn.Module) -> bool:
    if _own_class(module).__module__.partition(".")[0] in ("torch", "complexnorm"):
        return False
    is_native = isinstance(module, ComplexNorm) and not isinstance(module, Converted)
    if is_native or isinstance(module, torch.jit.ScriptModule):
        return False
    if any(map(nn.parameter.is_lazy, module.parameters())):
        return False
    return is_small(module) or any(library_norms(module))


def _checked_rules(rules: Rules | None, example: Example | None) -> Rules:
    if not isinstance(rules, Mapping | None):
        raise TypeError(
            f"rules must be a dict from classes to functions, got {type(rules).__name__}"
        )
    for kind, rule in (rules or {}).items():
        if not (isinstance(kind, type) and issubclass(kind, nn.Module) and callable(rule)):
            raise TypeError(f"rules must map module classes to functions, got {kind!r}: {rule!r}")
    if rules and example is None:
        raise ValueError("rules need an example, which shows the calls to compare them on")
    return rules or {}


CONVERTED, OURS, LEFT = VERDICTS = "converted", "ours already", "left alone"


def _grouped(rows: Sequence[Row]) -> list[Row]:
    """Merge the rows that differ only in their paths."""
    groups: dict[Row, list[str]] = {}
    for row in rows:
        groups.setdefault(row._replace(path=""), []).append(row.path)
    return [
        row._replace(path=f"{first} and {len(others)} more" if others else first)
        for row, (first, *others) in groups.items()
    ]


def _advice(rows: Sequence[Row]) -> str:
    rules = ", ".join(dict.fromkeys(f"{row.kind}: rule" for row in rows))
    return (
        "If it is an edited copy of a known norm, try it without the edit. "
        f"To vouch for a rule of your own, pass an example and rules={{{rules}}}."
    )


def complaints(rows: Sequence[Row], unused_rules: Sequence[type]) -> list[str]:
    found = [
        f"rules has one for {k.__name__}, but no module is of exactly that class"
        for k in unused_rules
    ]
    for row in _grouped([row for row in rows if row.verdict == LEFT and row.is_expected]):
        advice = "Your rule is not used." if row.has_own_rule else _advice([row])
        found.append(f"{row.path} ({row.kind}) is {row.outcome()}. {advice}")
    return found


def table(rows: Sequence[Row]) -> str:
    if not rows:
        return "complexnorm.convert found no complex norm"
    cells = [
        ("Module", "Class", "Outcome"),
        *((r.path, r.kind, r.outcome()) for r in _grouped(rows)),
    ]
    paths, kinds = (max(len(line[column]) for line in cells) for column in range(2))
    lines = [f"{path:{paths}}  {kind:{kinds}}  {outcome}" for path, kind, outcome in cells]
    if left := [row for row in rows if row.verdict == LEFT and not row.has_own_rule]:
        lines.append(_advice(left))
    counts = Counter(row.verdict for row in rows)
    total = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])
    return "\n".join([*lines, f"In all: {total}"])
