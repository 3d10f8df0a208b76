"""Decides on the example which norms may recompute their outputs."""

import contextlib
from functools import partial
from typing import NamedTuple

from torch import nn

from .._core.containers import tensors_in
from .._layers.base import ComplexNorm
from .._recompute.audit import Audit, Findings
from .example import Example, without_trace

_UNSEEN_WRITE = "autograd may miss a write to its tensors, as by `.data`, NumPy or a collective"


class Decision(NamedTuple):
    recomputes: bool
    remark: str = ""

    def describe(self) -> str:
        if self.recomputes:
            return f"recomputes, but {self.remark}" if self.remark else "recomputes"
        return f"does not recompute, because {self.remark}"


def decide(
    model: nn.Module, example: Example | None, recompute: bool
) -> dict[ComplexNorm, Decision]:
    """Decide for each norm, and leave the model as it was."""
    norms = [module for module in model.modules() if isinstance(module, ComplexNorm)]
    if not (recompute and norms):
        return dict.fromkeys(norms, Decision(False, "recompute is False"))
    if example is None:  # an earlier decision stands
        off = Decision(False, "there is no example")
        return {norm: Decision(True) if norm._recomputes else off for norm in norms}

    findings, errors = Findings(), []
    for training in (True, False):
        with without_trace(model, example) as run:
            audit = Audit(findings)
            for norm in norms:
                vars(norm)["_compute"] = partial(audit.normalize, norm)
            with contextlib.suppress(NotImplementedError):  # an exported child has just one mode
                model.train(training)
            try:
                with audit:
                    output = run()
                audit.collect_saved(tensors_in(output))
            except Exception as error:
                errors.append(error)
            audit.conclude()
    if len(errors) == 2:  # the example has to work in one mode only
        raise errors[0]
    errors.clear()  # a traceback refers to this frame, and the cycle would keep the model alive
    return {norm: _decision(norm, findings) for norm in norms}


def _decision(norm: ComplexNorm, findings: Findings) -> Decision:
    obstacles = findings.obstacles[norm]
    if norm in findings.unsafe:
        return Decision(False, _UNSEEN_WRITE)
    if None not in obstacles:  # one call without any is enough, as each call looks again
        reason = min(filter(None, obstacles), default="the example does not run it on the kernels")
        return Decision(False, reason)
    return Decision(True, "" if norm in findings.gaining else "that gains nothing on the example")
