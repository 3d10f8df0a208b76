"""Swaps other libraries' layers for drop-ins throughout a model."""

import logging
import warnings
from collections import Counter

from torch import nn

from .._drop_ins.building import adopt_children
from .._drop_ins.layer import DropIn
from .._layers.base import ComplexNorm
from .._tools.tree import replace_modules
from .proof import first_proven
from .recognition import Refusal, candidates, resembled_libraries

_log = logging.getLogger("complexnorm")


def convert(model: nn.Module, *, strict: bool = False) -> nn.Module:
    """Replace other libraries' complex batch norms in ``model`` with drop-ins on our kernels.

    A layer is swapped only after a copy of it and its drop-in agreed on small probes. Parameters
    stay the same objects, so an optimiser goes on. Each swap is logged at level INFO.

    Args:
        model: Changed in place.
        strict: A look-alike that cannot be swapped gives a warning. With this it raises
            ``ValueError`` instead, and nothing is swapped.

    Returns:
        The model, or its replacement if it is itself such a layer.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    uses = Counter(child for module in model.modules() for child in module.children())
    swaps: dict[nn.Module, DropIn] = {}
    titles, complaints = {}, []
    for path, module in model.named_modules():
        libraries = [] if isinstance(module, ComplexNorm) else resembled_libraries(module)
        if not libraries:
            continue
        titles[module] = f"{path or 'the model'} ({type(module).__name__})"
        try:
            if any(uses[child] > 1 for child in module.children()):
                raise Refusal("one of its children is also used elsewhere")
            swaps[module] = first_proven(module, candidates(module, libraries))
        except Refusal as refusal:
            complaints.append(f"{titles[module]} is left alone, because {refusal}")

    if strict and complaints:
        raise ValueError("\n".join(["complexnorm.convert changed nothing:", *complaints]))
    for complaint in complaints:
        warnings.warn(f"complexnorm.convert: {complaint}", stacklevel=2)
    for module, layer in swaps.items():
        adopt_children(layer, module)
        _log.info("Swapped %s for the %s drop-in", titles[module], layer._library)
    return replace_modules(model, swaps.get)
