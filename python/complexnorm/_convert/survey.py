"""Decides for each module what `convert` will do with it, and changes nothing."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from .._core.containers import tensors_in
from .._drop_ins.base import BaseDropIn
from .._layers.base import ComplexNorm, RealState
from .._libraries.table import LIBRARIES, Kind
from .._rules.ruled import Proof, Rule, own_class, rule_of
from .._rules.shipped import SHIPPED
from .candidates import candidates
from .example import Example
from .inputs import Inputs, inputs_of
from .look_alikes import has_name_of_norm, kind_by_name, looks_like_complex_norm, real_norms_in
from .nearest import Probe, by_experiment, by_kind
from .proof import CannotRun, Mismatch, first_proven
from .recognition import Refusal, Resemblance, kind_of_real, resemblance_of
from .report import BY_RULE, LEFT, OURS, SWAPPED, Row
from .rule_proof import check_can_have_rule, is_one_call_on_parts, prove

log = logging.getLogger("complexnorm")

Rules = Mapping[type[nn.Module], Rule]
_AS_ITS_NORMS = "which computes the same function as two such norms"


@dataclass
class Survey:
    swaps: dict[nn.Module, BaseDropIn] = field(default_factory=dict)
    proofs: dict[nn.Module, Proof] = field(default_factory=dict)
    rows: dict[nn.Module, Row] = field(default_factory=dict)
    complaints: list[str] = field(default_factory=list)


def survey(model: nn.Module, example: Example | None, rules: Rules, explains: bool) -> Survey:
    """With `explains` it also names all look-alikes and their nearest layers, which takes time."""
    return _Surveyor(model, example, rules, explains).run()


def _is_foreign(module: nn.Module) -> bool:
    is_ours_or_torchs = own_class(module).__module__.partition(".")[0] in ("torch", "complexnorm")
    return not (is_ours_or_torchs or isinstance(module, RealState | torch.jit.ScriptModule))


def _is_small(module: nn.Module) -> bool:
    """Tell whether it could be one norm or activation, as opposed to a block of layers."""
    members = list(module.modules())
    is_learned = (bool(m._parameters) and not (_is_foreign(m) or kind_of_real(m)) for m in members)
    return (
        len(members) <= 4
        and not any(is_learned)
        and not any(p.ndim > 3 and p.numel() > max(p.shape) for p in module.parameters())
    )


class _Surveyor:
    def __init__(
        self, model: nn.Module, example: Example | None, rules: Rules, explains: bool
    ) -> None:
        self._model, self._rules, self._explains = model, rules, explains
        self._has_example = example is not None
        self._uses = Counter(child for module in model.modules() for child in module.children())
        self._titles = {
            module: f"{path or 'the model'} ({type(module).__name__})"
            for path, module in model.named_modules()
        }
        watched = [module for module in model.modules() if self._is_worth_watching(module)]
        if explains:
            watched += [c for module in watched for c in module.children() if kind_of_real(c)]
        self._inputs = inputs_of(dict.fromkeys(watched), model, example)
        self._found, self._settled = Survey(), set[nn.Module]()
        self._objections: dict[nn.Module, str] = {}

    def _is_worth_watching(self, module: nn.Module) -> bool:
        if own_class(module) in self._rules:
            return True
        if not _is_foreign(module) or rule_of(module):
            return False
        if self._explains:
            return _is_small(module) or has_name_of_norm(module)
        resemblance = resemblance_of(module)
        return _is_small(module) and (resemblance is None or not resemblance.by_name)

    def run(self) -> Survey:
        found = self._found
        for module in self._titles:
            if module not in self._settled:
                self._settle(module)
        for module in reversed(self._titles) if self._explains else ():  # the innermost first
            if module not in self._settled and _is_foreign(module):
                self._name(module)
        present = set(map(own_class, self._titles))
        found.complaints += [
            f"rules has one for {kind.__name__}, but no module is of exactly that class"
            for kind in self._rules
            if kind not in present
        ]
        found.rows = {module: found.rows[module] for module in self._titles if module in found.rows}
        return found

    def _add(self, module: nn.Module, taken_for: str, verdict: str, detail: str = "") -> None:
        self._found.rows[module] = Row(self._titles[module], taken_for, verdict, detail)
        self._settled.update([module] if verdict == LEFT else module.modules())

    def _settle(self, module: nn.Module) -> None:
        if own_class(module) in self._rules and self._try_own_rule(module):
            return
        if isinstance(module, ComplexNorm):
            self._add(module, getattr(module, "_library", "complexnorm"), OURS)
        elif (rule := rule_of(module)) is not None:
            self._add(module, SHIPPED.get(rule, "your rule"), OURS)
        elif (resemblance := resemblance_of(module)) is not None:
            self._try_drop_in(module, resemblance)
        elif not self._try_shipped_rules(module) and self._explains:
            self._name_real_norms(module)

    def _try_own_rule(self, module: nn.Module) -> bool:
        try:
            inputs = check_can_have_rule(module, self._inputs.get(module))
            self._found.proofs[module] = prove(module, self._rules[own_class(module)], inputs)
        except Refusal as refusal:
            self._found.complaints.append(
                f"{self._titles[module]} does not get your rule, because {refusal}"
            )
            self._found.rows[module] = Row(self._titles[module], "your rule?", LEFT, str(refusal))
            return False
        self._add(module, "your rule", BY_RULE)
        return True

    def _try_shipped_rules(self, module: nn.Module) -> bool:
        inputs = self._inputs.get(module)
        calls = inputs.calls.values() if inputs and _is_small(module) else ()
        if not any(x.is_complex() for call in calls for x in tensors_in(call)):
            return False
        if not all(call.args for call in calls):
            self._objections[module] = "the shipped rules take no keyword arguments"
            return False
        if is_one_call_on_parts(module, next(iter(calls))):  # which no rule would speed up
            return False
        for rule, name in SHIPPED.items():
            try:
                self._found.proofs[module] = prove(
                    module, rule, check_can_have_rule(module, inputs)
                )
            except (CannotRun, Mismatch):
                continue
            except Refusal as refusal:
                self._objections[module] = str(refusal)
                break
            self._add(module, name, BY_RULE)
            return True
        return False

    def _try_drop_in(self, module: nn.Module, resemblance: Resemblance) -> None:
        members = [member for member in module.modules() if member is not module]
        self._settled.update(members if resemblance.children else ())
        try:
            if any(self._uses[member] > 1 for member in members):
                raise Refusal("one of its children is also used elsewhere")
            layer = self._found.swaps[module] = first_proven(
                module, candidates(module, resemblance)
            )
        except Refusal as refusal:
            if resemblance.by_name or not self._try_shipped_rules(module):
                self._refuse(module, resemblance, str(refusal))
        else:
            self._add(module, resemblance.describe(layer), SWAPPED)

    def _refuse(self, module: nn.Module, resemblance: Resemblance, reason: str) -> None:
        kind = LIBRARIES[resemblance.libraries[0]].kind
        message = f"{self._titles[module]} is {LEFT}, because {reason}"
        if resemblance.by_name and kind == "batch":
            self._found.complaints.append(message)
        else:  # a model that once converted under `strict` must go on doing so
            log.info("%s", message)
        if resemblance.objection:
            reason += f", and {self._why_no_rule(module)}"
            nearest = by_kind(kind_by_name(module), "which computes another function")
        elif resemblance.children:
            norm = next(filter(kind_of_real, module.modules()))
            nearest = by_kind(kind_of_real(norm) or kind, _AS_ITS_NORMS, whiten=False)
        else:
            nearest = self._nearest(module, kind)
        self._add(module, f"{resemblance.describe()}?", LEFT, f"{reason}. {nearest}")

    def _name_real_norms(self, module: nn.Module) -> None:
        if pairs := list(real_norms_in(module)):
            names = ", ".join(" and ".join(pair.names) for pair in pairs)
            reason = f"its own code calls its real norms ({names}), one for each part"
            nearest = by_kind(pairs[0].kind, _AS_ITS_NORMS, whiten=False)
            self._add(module, "two real norms?", LEFT, f"{reason}. {nearest}")
            self._settled.update(module._modules[name] for pair in pairs for name in pair.names)  # type: ignore[misc]

    def _name(self, module: nn.Module) -> None:
        named = [member for member in module.modules() if member in self._found.rows]
        if any(m not in self._found.proofs or has_name_of_norm(m) for m in named):
            return
        if looks_like_complex_norm(module, self._inputs):
            reason = f"no drop-in has its state, and {self._why_no_rule(module)}"
            nearest = self._nearest(module, kind_by_name(module))
            self._add(module, "a complex norm?", LEFT, f"{reason}. {nearest}")

    def _why_no_rule(self, module: nn.Module) -> str:
        if not self._has_example:
            return "rules need an example"
        if module not in self._inputs:
            return "the example does not call it"
        return self._objections.get(module, "no rule computes its function")

    def _nearest(self, module: nn.Module, likely: Kind) -> str:
        probe = self._explains and Probe.of(module, self._inputs.get(module, Inputs()))
        verdict = "which was not compared with it"
        return (probe and by_experiment(probe)) or by_kind(likely, verdict)
