"""Decides on the example which norms may recompute their outputs."""

from functools import partial
from typing import NamedTuple

from torch import nn

from .._core.containers import tensors_in
from .._layers.base import ComplexNorm
from .._recompute.audit import Audit, Findings
from .example import Example, Run, in_both_modes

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

    findings = Findings()

    def watch(run: Run) -> None:
        audit = Audit(findings)
        for norm in norms:
            vars(norm)["_compute"] = partial(audit.normalize, norm)
        try:
            with audit:
                output = run()
            audit.collect_saved(tensors_in(output))
        finally:
            audit.conclude()

    in_both_modes(model, example, watch)
    return {norm: _decision(norm, findings) for norm in norms}


def _decision(norm: ComplexNorm, findings: Findings) -> Decision:
    obstacles = findings.obstacles[norm]
    if norm in findings.unsafe:
        return Decision(False, _UNSEEN_WRITE)
    if None not in obstacles:  # one call without any is enough, as each call looks again
        reason = min(filter(None, obstacles), default="the example does not run it on the kernels")
        return Decision(False, reason)
    return Decision(True, "" if norm in findings.gaining else "that gains nothing on the example")
