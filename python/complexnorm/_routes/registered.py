"""The ops that have autograd, which are what compilers, modes and tensor subclasses get to see."""

from typing import Any

import torch
from torch import Tensor

from .._core.call import Call, Result, State, Update
from .._core.packing import Packings
from .._core.torch_private import (
    below_autograd,
    is_exporting,
    is_repeat,
    process_group_named,
    under_torch_compile,
)
from .._kernels import ops
from .._reference import running
from . import public_ops
from .autograd import record


def forward(call: Call) -> Result:
    if is_exporting():
        return public_ops.forward(call.unpacked())
    group = call.spec.process_group
    name = None if group is None else group.group_name
    *output, statistics = _NORMALIZE(*ops.operands_of(call), name)
    return Result(tuple(output), statistics)


def _call_of(*arguments: Any) -> Call:
    call, group = ops.call_of(*arguments[:-1]), arguments[-1]
    spec = call.spec._replace(process_group=group and process_group_named(group))
    return call._replace(spec=spec)


def _normalize(*arguments: Any) -> list[Tensor]:
    output, statistics = ops.forward(_call_of(*arguments))
    return [*output, statistics]


def _normalize_with_autograd(*arguments: Any) -> list[Tensor]:
    public_ops.refuse_transforms(arguments)
    # torch.compile keeps its own record of the backward, so its graph can do with the inner op.
    # Any other tracer's graph may be differentiated later, and has to hold this one.
    with below_autograd():
        *output, statistics = (_normalize if under_torch_compile() else _NORMALIZE)(*arguments)
    result = record(_call_of(*arguments), Result(tuple(output), statistics), ops.backward)
    return [*result.output, statistics]


def _update_by_reference(statistics: Tensor, *arguments: Any) -> None:
    if is_repeat():  # asked here, when the op runs, so that it holds for compiled code too
        return
    mean, cov, counters, mean_packing, cov_packing, momentum, tensor, correction, eps = arguments
    update = Update(momentum if tensor is None else tensor, correction, eps)
    packings = Packings(running_mean=mean_packing, running_cov=cov_packing)
    running.update(update, packings, State((), (), mean, cov, counters), statistics)


# With a group's name, the op includes its collective.
ops.library.define(f"_normalize({ops.OPERANDS}, str? group_name) -> Tensor[]")
ops.library.impl("_normalize", _normalize, "CompositeExplicitAutograd")
ops.library.impl("_normalize", _normalize_with_autograd, "Autograd")
torch.library.register_fake("complexnorm::_normalize", ops.fake_forward, lib=ops.library)
_NORMALIZE = torch.ops.complexnorm._normalize.default

UPDATE_BY_REFERENCE = ops.define("_update_by_reference", ops.UPDATE_SCHEMA, lambda *_: None)
ops.library.impl("_update_by_reference", _update_by_reference, "CompositeExplicitAutograd")
for _key in ("Conjugate", "Negative"):  # torch's handlers of those cannot write to a list
    ops.library.impl("_update_by_reference", torch.library.fallthrough_kernel, _key)
