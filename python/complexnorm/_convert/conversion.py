"""Swaps other libraries' layers for drop-ins throughout a model, and turns recomputing on."""

import logging
import warnings
from collections import Counter
from dataclasses import dataclass, field

from torch import nn

from .._drop_ins.base import BaseDropIn
from .._drop_ins.building import adopt_children
from .._layers.base import ComplexNorm
from .._libraries.table import LIBRARIES
from .._tools.tree import replace_modules
from . import report
from .candidates import candidates
from .example import Example, check_example
from .proof import first_proven
from .recognition import Refusal, resemblance_of
from .recomputing import decide

_log = logging.getLogger("complexnorm")


def convert(
    model: nn.Module,
    *,
    strict: bool = False,
    example: Example | None = None,
    verbose: bool = False,
    recompute: bool = True,
) -> nn.Module:
    """Replace other libraries' complex norms in ``model`` with drop-ins on our kernels.

    A layer is swapped only after a copy of it and its drop-in agreed on small probes. Parameters
    stay the same objects, so an optimiser goes on. Each swap is logged at level INFO.

    Args:
        model: Changed in place.
        strict: A batch norm's look-alike that cannot be swapped gives a warning. With this it
            raises ``ValueError`` instead, and nothing is swapped.
        example: A tuple of the model's arguments, or a function that takes the model, runs it and
            returns its output. With it, backward recomputes the norms' outputs and their
            activations in place of keeping them, which saves memory and changes no result. It runs
            once in training mode and once in eval mode. If both raise, nothing has changed.
        verbose: Print a table of the layers and of what was done with each.
        recompute: False turns recomputing off, also in a model that had it.

    Returns:
        The model, or its replacement if it is itself such a layer.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if example is not None:
        check_example(example)
    survey = _survey(model)
    if strict and survey.complaints:
        raise ValueError("\n".join(["complexnorm.convert changed nothing:", *survey.complaints]))
    for complaint in survey.complaints:
        warnings.warn(f"complexnorm.convert: {complaint}", stacklevel=2)

    model = replace_modules(model, survey.swaps.get)
    try:
        decisions = decide(model, example, recompute)
    except BaseException:
        originals: dict[nn.Module, nn.Module] = {new: old for old, new in survey.swaps.items()}
        replace_modules(model, originals.get)
        raise
    for module, layer in survey.swaps.items():
        adopt_children(layer, module)
        _log.info("Swapped %s for the %s drop-in", survey.rows[module].layer, layer._library)

    for norm, decision in decisions.items():
        norm._recomputes = decision.recomputes

    rows = []
    for module, row in survey.rows.items():
        if isinstance(ours := survey.swaps.get(module, module), ComplexNorm):
            note = decisions[ours].describe()
            if example is not None:
                _log.info("%s %s", row.layer, note)
            row = row._replace(outcome=f"{row.outcome}; {note}")
        rows.append(row)
    if verbose:
        print(report.table(rows) if rows else "complexnorm.convert found no complex norm")
    elif not survey.complaints and not decisions:
        warnings.warn(
            "complexnorm.convert found no layer that it can swap, and the model has none of ours. "
            "With verbose=True it lists what it looked at.",
            stacklevel=2,
        )
    return model


@dataclass
class _Survey:
    swaps: dict[nn.Module, BaseDropIn] = field(default_factory=dict)
    rows: dict[nn.Module, report.Row] = field(default_factory=dict)
    complaints: list[str] = field(default_factory=list)


def _survey(model: nn.Module) -> _Survey:
    uses = Counter(child for module in model.modules() for child in module.children())
    survey, settled = _Survey(), set[nn.Module]()
    for path, module in model.named_modules():
        title = f"{path or 'the model'} ({type(module).__name__})"
        if module in settled:
            continue
        if isinstance(module, ComplexNorm):
            kind = getattr(module, "_library", "complexnorm")
            survey.rows[module] = report.Row(title, kind, "ours already")
            settled.update(module.modules())
        elif (resemblance := resemblance_of(module)) is not None:
            members = [member for member in module.modules() if member is not module]
            settled.update(members if resemblance.children else ())
            try:
                if any(uses[member] > 1 for member in members):
                    raise Refusal("one of its children is also used elsewhere")
                layer = survey.swaps[module] = first_proven(module, candidates(module, resemblance))
            except Refusal as refusal:
                outcome = f"left alone, because {refusal}"
                survey.rows[module] = report.Row(title, f"{resemblance.describe()}?", outcome)
                if resemblance.by_name and LIBRARIES[resemblance.libraries[0]].kind == "batch":
                    survey.complaints.append(f"{title} is {outcome}")
                else:  # a model that once converted under `strict` must go on doing so
                    _log.info("%s is %s", title, outcome)
            else:
                survey.rows[module] = report.Row(title, resemblance.describe(layer), "swapped")
    return survey
