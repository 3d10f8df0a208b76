"""Swaps other libraries' layers for drop-ins, gives others rules, and turns recomputing on."""

import warnings
from collections.abc import Mapping

from torch import nn

from .._drop_ins.building import adopt_children
from .._rules.outline import PROOF
from .._rules.ruled import set_rule
from .._tools.tree import replace_modules
from . import report
from .example import Example, check_example
from .recomputing import decide
from .survey import Rules, log, survey


def convert(
    model: nn.Module,
    *,
    strict: bool = False,
    example: Example | None = None,
    verbose: bool = False,
    recompute: bool = True,
    rules: Rules | None = None,
) -> nn.Module:
    """Replace other libraries' complex norms in ``model`` with drop-ins on our kernels.

    A layer is swapped only after a copy of it and its drop-in agreed on small probes. Parameters
    stay the same objects, so an optimiser goes on. Each swap is logged at level INFO.

    Args:
        model: Changed in place.
        strict: A batch norm's look-alike that cannot be swapped gives a warning, and so does one of
            ``rules`` that is not used. With this they raise ``ValueError``, and nothing changes.
        example: A tuple of the model's arguments, a dict of its keyword arguments, or a function
            that takes the model, runs it and returns its output. With it, further layers get a
            rule, and backward recomputes the norms' outputs and their activations in place of
            keeping them. It runs up to twice in each mode. If both raise, nothing has changed.
        verbose: Print a table of the layers and of what was done with each.
        recompute: False turns recomputing off, also in a model that had it.
        rules: ``{cls: function}``, where ``function(module, *args, **kwargs)`` computes the output
            of a module of exactly that class. Each is proved on the example before it is used.

    Returns:
        The model, or its replacement if it is itself such a layer.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if example is not None:
        check_example(example)
    found = survey(model, example, _checked_rules(rules, example), explains=verbose)
    if strict and found.complaints:
        raise ValueError("\n".join(["complexnorm.convert changed nothing:", *found.complaints]))
    for complaint in found.complaints:
        warnings.warn(f"complexnorm.convert: {complaint}", stacklevel=2)

    model = replace_modules(model, found.swaps.get)
    earlier_proofs = {module: vars(module).get(PROOF) for module in found.proofs}
    try:
        for module, proof in found.proofs.items():
            set_rule(module, proof)
        decisions = decide(model, example, recompute)
    except BaseException:
        for module, earlier in earlier_proofs.items():
            set_rule(module, earlier)
        originals: dict[nn.Module, nn.Module] = {new: old for old, new in found.swaps.items()}
        replace_modules(model, originals.get)
        raise
    for module, layer in found.swaps.items():
        adopt_children(layer, module)
        log.info("Swapped %s for the %s drop-in", found.rows[module].layer, layer._library)
    for module in found.proofs:
        log.info("Gave %s a rule: %s", *found.rows[module][:2])
    for norm, decision in decisions.items():
        norm._recomputes = decision.recomputes

    rows = []
    for module, row in found.rows.items():
        if (ours := found.swaps.get(module, module)) in decisions:
            row = row._replace(detail=decisions[ours].describe())
            if example is not None:
                log.info("%s %s", row.layer, row.detail)
        rows.append(row)
    if verbose:
        print(report.table(rows) if rows else "complexnorm.convert found no complex norm")
    elif not found.complaints and all(row.verdict == report.LEFT for row in rows):
        warnings.warn(
            "complexnorm.convert found no layer that it can swap, and the model has none of ours. "
            "With verbose=True it lists what it looked at.",
            stacklevel=2,
        )
    return model


def _checked_rules(rules: Rules | None, example: Example | None) -> Rules:
    if not isinstance(rules, Mapping | None):
        raise TypeError(
            f"rules must be a dict from classes to functions, got {type(rules).__name__}"
        )
    for kind, rule in (rules or {}).items():
        if not (isinstance(kind, type) and issubclass(kind, nn.Module) and callable(rule)):
            raise TypeError(f"rules must map module classes to functions, got {kind!r}: {rule!r}")
    if rules and example is None:
        raise ValueError("rules need an example, on whose inputs they are proved")
    return rules or {}
