"""The one function behind every layer, and the three routes that lead from it to a result."""

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .._backends import loader, ops
from .._backends.loader import has_kernels
from .._backends.reference import inference, running
from .._backends.reference import layer as reference
from .._core import torch_private as private
from .._core.call import BATCH, SPLIT, WHITEN, Call, Form, Result, Spec, State
from .._core.checks import check_memory
from .._core.forms import Input, as_input, shaped_like
from .._core.packing import Tensors
from .._core.torch_private import (
    below_autograd,
    has_tangent,
    is_exporting,
    is_jit_tracing,
    is_repeat,
    is_traced,
    is_watched,
    under_func_transform,
    under_mode,
    under_onnx_export,
    unrecorded_no_grad,
)
from . import inplace, traceable
from .autograd import record
from .validate import checked_call


def normalize(input: Input, form: Form, spec: Spec, state: State) -> Input:
    """Run a call. The fast path checks and serves the common ones, and hands back the rest."""
    if not is_dynamo_compiling() and (served := loader.fast_path(input, form, spec, state)):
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
    if is_watched(call.tensors()):
        return _updated(call, traceable.forward(call))
    # The fast path may not have been loaded yet, or may have needed the rows flattened.
    has_fast_path = spec.process_group is None and loader.load_fast_path(input[0].device)
    if has_fast_path and (served := loader.fast_path(as_input(input), form, spec, state)):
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
    loader.load_fast_path(call.input[0].device)  # for the next call
    moments = inplace.moments_for_test(call)
    copy = inplace.copy_for_backward(call, moments)
    if is_watched(call.tensors()):
        with torch.no_grad():
            output, statistics = _updated(call, traceable.forward(inplace.out_of_place(call)))
            inplace.deliver(call, output)
    else:
        statistics = ops.forward(call, moments).statistics
        torch.autograd.graph.increment_version(call.input)
    return record(call, Result(call.input, statistics), ops.backward, copy)


def _by_reference(call: Call) -> Result:
    spec, state = call.spec, call.state
    if spec.process_group is None and under_onnx_export():
        return Result(inference.forward(call), torch.empty(0))
    native = call.unpacked()
    is_dual = has_tangent(call.tensors())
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
        ops.update(traceable.UPDATE_BY_REFERENCE, *update)
    elif not is_repeat():
        with below_autograd():
            running.update(*update, moments.samples)
    return result


def suits_kernels(call: Call) -> bool:
    """Tell whether the kernels can run the call, and no tracer needs to see its arithmetic."""
    input, _, spec, state = call
    is_transformed = private.under_func_transform() or private.has_tangent(call.tensors())
    if is_transformed or not (spec.centre and spec.scale):
        return False
    if spec.pooling != BATCH and input[0].numel() == 0:  # there is no set to give a kernel
        return False
    if is_compiling():
        # Private ops may change, so an exported program holds only the public one.
        is_public = spec.pooling == BATCH and spec.statistic in (WHITEN, SPLIT)
        if private.is_exporting() and (spec.process_group is not None or not is_public):
            return False
        if torch.onnx.is_in_onnx_export():
            return False
    elif private.is_jit_tracing():
        return False
    elif spec.update and any(map(private.is_lazy, state.running_mean + state.running_cov)):
        return False  # an op cannot write to a list of those
    return all(
        map(_are_alike, (state.weight, state.bias, state.running_mean, state.running_cov))
    ) and has_kernels(input[0].device)


def _are_alike(entries: Tensors) -> bool:
    """The kernels read a matrix from separate tensors only if those share dtype and stride."""
    return len(entries) < 2 or all(
        t.dtype == entries[0].dtype and t.stride() == entries[0].stride() for t in entries[1:]
    )
