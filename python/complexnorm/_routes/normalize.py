"""The one function behind every layer, and the three routes that lead from it to a result."""

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .._core.call import Call, Form, Result, Spec, State
from .._core.checks import check_memory
from .._core.input import Input, as_input, shaped_like
from .._core.torch_private import (
    below_autograd,
    has_tangent,
    is_exporting,
    is_jit_tracing,
    is_repeat,
    is_traced,
    under_func_transform,
    under_mode,
    under_onnx_export,
    unrecorded_no_grad,
)
from .._kernels import loader, ops
from .._reference import inference, running
from .._reference import layer as reference
from . import inplace, registered
from .autograd import record
from .checked import checked_call
from .choice import is_watched, suits_kernels


def normalize(input: Input, form: Form, spec: Spec, state: State) -> Input:
    """Run a call. The autograd unit checks and serves the common ones, and hands back the rest."""
    if not is_dynamo_compiling() and (served := loader.unit(input, form, spec, state)):
        return served[0]  # type: ignore[no-any-return]
    return shaped_like(run(checked_call(input, form, spec, state)).output, input, form)


def run(call: Call) -> Result:
    input, form, spec, state = call
    if spec.process_group is not None and is_compiling() and not is_exporting():
        # The compiler could reorder or drop collectives differently on each rank.
        return torch.compiler.disable(run)(call)  # type: ignore[no-any-return]
    if spec.inplace:
        return _in_place(call)
    if not suits_kernels(call):
        return _by_reference(call)
    if is_watched(sum(state, input)):
        return _updated(call, registered.forward(call))
    # The unit may not have been loaded yet, or may have needed the rows flattened.
    has_unit = spec.process_group is None and loader.load_unit(input[0].device)
    if has_unit and (served := loader.unit(as_input(input), form, spec, state)):
        return Result((served[0],) if len(input) == 1 else served[0], served[1])
    return _updated(call, record(call, ops.forward(call), ops.backward))


def _updated(call: Call, result: Result) -> Result:
    update, packings = call.spec.update, call.spec.packings
    if update is not None and is_exporting():
        running.update(update, packings, call.state, result.statistics)
    elif update is not None:
        ops.update(ops.UPDATE, update, packings, call.state, result.statistics)
    return result


def _in_place(call: Call) -> Result:
    # Whoever is watching sees ordinary ops: a clone, the call out of place, and a copy back.
    if not (suits_kernels(call) and inplace.can_be_one_node(call)):
        output, statistics = run(inplace.out_of_place(call))
        return Result(inplace.deliver(call, output), statistics)
    inplace.check(call)
    moments = inplace.moments_for_test(call)
    copy = inplace.copy_for_backward(call, moments)
    if is_watched(sum(call.state, call.input)):
        with torch.no_grad():
            output, statistics = _updated(call, registered.forward(inplace.out_of_place(call)))
            inplace.deliver(call, output)
    else:
        statistics = ops.forward(call, moments).statistics
        torch.autograd.graph.increment_version(call.input)
    return record(call, Result(call.input, statistics), ops.backward, copy)


def _by_reference(call: Call) -> Result:
    spec, state = call.spec, call.state
    if spec.update is None and spec.process_group is None and under_onnx_export():
        return Result(inference.forward(call), torch.empty(0))
    native = call.unpacked()
    is_dual = has_tangent(sum(state, call.input))
    if spec.process_group is not None and (is_dual or under_func_transform()):
        raise RuntimeError(
            "complexnorm cannot use torch.func or forward AD on a synchronised layer"
        )
    for name, tensors in state._asdict().items():
        check_memory(name, tensors)
    if is_dual or is_traced():  # then torch derives the backward from the arithmetic
        result, moments = reference.forward(native)
    else:
        with unrecorded_no_grad(), reference.cheaply(call.input):
            result, moments = reference.forward(native)
        result = record(native, result, reference.backward)
    if spec.update is None or moments is None:
        return result
    update = spec.update, spec.packings, state, moments.to_table()
    if is_exporting() or (not is_compiling() and is_jit_tracing()):  # these store the graph
        running.update(*update)
    elif is_compiling() or under_mode() or isinstance(moments.samples, Tensor):
        # As one op, so that a forward and its repeat under a checkpoint look the same.
        ops.update(registered.UPDATE_BY_REFERENCE, *update)
    elif not is_repeat():
        with below_autograd():
            running.update(*update, moments.samples)
    return result
