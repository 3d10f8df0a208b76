"""Decides on the example which norms may recompute their outputs."""

from collections import defaultdict
from functools import partial

from torch import nn

from .._core.containers import tensors_in
from .._layers.base import ComplexNorm
from .._recompute.audit import UNSEEN_WRITE, Audit
from .example import Example, on_spare_state


def norms_in(model: nn.Module) -> list[ComplexNorm]:
    return [module for module in model.modules() if isinstance(module, ComplexNorm)]


def objections(model: nn.Module, example: Example) -> dict[ComplexNorm, str | None]:
    """Run the example once in each mode, and say for each norm why it must not recompute.

    The model stays as it was. The example has to work in one of the modes.
    """
    norms, errors = norms_in(model), []
    unsafe: set[nn.Module] = set()
    obstacles: dict[nn.Module, set[str | None]] = defaultdict(set)
    for training in (True, False) if norms else ():
        audit = Audit()
        with on_spare_state(model, example) as run:
            for norm in norms:
                vars(norm)["_compute"] = partial(audit.normalize, norm)
            try:
                model.train(training)
                with audit:
                    outputs = tensors_in(run())
                if not outputs:
                    raise ValueError("example must give the model's output, but it gave no tensor")
            except Exception as error:
                errors.append(error)
            else:
                audit.collect_saved(outputs)
                for norm in norms:
                    obstacles[norm] |= audit.obstacles[norm]
            unsafe |= audit.unsafe_norms()
    if len(errors) == 2:
        raise errors[0]
    return {norm: UNSEEN_WRITE if norm in unsafe else _objection(obstacles[norm]) for norm in norms}


def _objection(obstacles: set[str | None]) -> str | None:
    """One call that could recompute is enough, as each call looks for obstacles again."""
    if None in obstacles:
        return None
    return min(filter(None, obstacles), default="the example does not run it on the kernels")
