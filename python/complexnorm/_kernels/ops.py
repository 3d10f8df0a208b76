"""The private ops whose kernels are in C++ (csrc/binding/private_ops.cpp), and their callers.

They have no autograd, so a compiled graph runs them without any Python. They are never stored, and
may change in any release.
"""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from .._core import collectives
from .._core.call import (
    GROUP,
    ROW_STATISTICS_WIDTH,
    ROWS,
    STATISTICS_WIDTH,
    Backward,
    Call,
    Form,
    Result,
    Spec,
    State,
    Update,
    channels_of,
)
from .._core.packing import Packing, Packings, unpack

library = torch.library.Library("complexnorm", "FRAGMENT")

OPERANDS = "Tensor[] input, Tensor[] state, int[] codes, float eps, float? negative_slope"
UPDATE_SCHEMA = (
    "(Tensor statistics, Tensor(a!)[] running_mean, Tensor(b!)[] running_cov, "
    "Tensor(c!)[] counters, int mean_packing, int cov_packing, float? momentum, "
    "Tensor? momentum_tensor, int correction, float eps) -> ()"
)


def operands_of(call: Call) -> tuple[Any, ...]:
    """List the values of OPERANDS. csrc/binding/codes.h has the same order."""
    input, form, spec, state = call
    roles = (
        state.weight,
        state.bias,
        state.slope,
        *(((), ()) if spec.batch_statistics else state[2:4]),
    )
    pooling = spec.pooling, spec.set_channels, spec.statistic, spec.correction
    codes = (
        *form[:2],
        *pooling,
        *map(int, (spec.batch_statistics, *spec.packings)),
        *map(len, roles),
    )
    slope = None if spec.negative_slope is None else float(spec.negative_slope)
    return input, sum(roles, ()), codes, float(spec.eps), slope


def call_of(input: Any, state: Any, codes: Sequence[int], eps: float, negative_slope: Any) -> Call:
    """Invert `operands_of`."""
    layout, channel_dim, pooling, members, statistic, correction, from_batch = codes[:7]
    tensors = iter(state)
    weight, bias, slope, mean, cov = [tuple(islice(tensors, count)) for count in codes[11:]]
    spec = Spec(eps, statistic, pooling, members, bool(from_batch), packings=Packings(*codes[7:11]))
    spec = spec._replace(correction=correction, negative_slope=negative_slope)
    form = Form(layout, channel_dim)
    return Call(tuple(input), form, spec, State(weight, bias, mean, cov, (), slope))


def empty_results(call: Call) -> list[Tensor]:
    """Make tensors like a forward's output and its statistics, which have a row for each set."""
    x, sets, width = call.input[0], channels_of(call.input, call.form), STATISTICS_WIDTH
    if call.spec.pooling == ROWS:
        sets, width = math.prod(x.shape[: call.form.channel_dim]), ROW_STATISTICS_WIDTH
    elif call.spec.pooling == GROUP:
        sets = x.shape[0] * (sets // call.spec.set_channels)
    return [*map(torch.empty_like, call.input), x.new_empty((sets, width), dtype=torch.float64)]


def fake_forward(*arguments: Any) -> list[Tensor]:
    return empty_results(call_of(*arguments[:5]))


def _fake_backward(*arguments: Any) -> list[Tensor]:
    input, weight, bias, slope = call_of(*arguments[:5]).differentiable()
    statistics, grad_output, needs = arguments[5:8]
    sums = statistics.new_empty(statistics.shape[0], 6)
    models = zip(needs, (input or grad_output, weight, bias, slope, [sums]), strict=True)
    return [torch.empty_like(tensor) for need, each in models if need for tensor in each]


def define(name: str, schema: str, fake: Callable[..., Any] | None = None) -> Any:
    """Declare an op that autograd passes by."""
    library.define(name + schema)
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    if fake is not None:
        torch.library.register_fake(f"complexnorm::{name}", fake, lib=library)
    return getattr(torch.ops.complexnorm, name).default


_FORWARD = define("_forward", f"({OPERANDS}, Tensor? gathered) -> Tensor[]", fake_forward)
_FORWARD_IN_PLACE = define(
    "_forward_in_place", f"({OPERANDS.replace('[]', '(a!)[]', 1)}, Tensor? gathered) -> Tensor"
)
_MOMENTS = define("_moments", f"({OPERANDS}) -> Tensor")
_REPLAY = define("_replay", f"({OPERANDS}, Tensor statistics) -> Tensor[]")
_BACKWARD = define(
    "_backward",
    f"({OPERANDS}, Tensor statistics, Tensor[] grad_output, bool[] needs, bool from_output, "
    "Tensor? all_sums) -> Tensor[]",
    _fake_backward,
)
_TEST_INVERTIBILITY = define(
    "_test_invertibility", f"({OPERANDS}, ScalarType dtype, int channels, Tensor(a!) flag) -> ()"
)
UPDATE = define("_update", UPDATE_SCHEMA, lambda *arguments: None)


def _run(op: Any, call: Call, *arguments: Any) -> Any:
    try:
        return op(*operands_of(call), *arguments)
    except RuntimeError as error:
        if "complexnorm could not allocate" in str(error):  # the stable ABI loses its type
            raise torch.OutOfMemoryError(str(error)) from None
        raise


def forward(call: Call) -> Result:
    """Run the kernels, without the update and outside autograd."""
    group, gathered = call.spec.process_group, None
    if group is not None:
        gathered = collectives.gather(_run(_MOMENTS, call), group).flatten(0, 1)
    if call.spec.inplace:
        return Result(call.input, _run(_FORWARD_IN_PLACE, call, gathered))
    *output, statistics = _run(_FORWARD, call, gathered)
    return Result(tuple(output), statistics)


def replay(call: Call, statistics: Tensor) -> Sequence[Tensor]:
    """Compute a forward's output again, from the statistics that it left."""
    return _run(_REPLAY, call, statistics)  # type: ignore[no-any-return]


def backward(backward: Backward) -> list[Tensor]:
    call, statistics, grad_output, needs, from_output = backward

    def run(needs: list[bool], all_sums: Tensor | None = None) -> list[Tensor]:
        return _run(_BACKWARD, call, statistics, grad_output, needs, from_output, all_sums)  # type: ignore[no-any-return]

    if call.spec.process_group is None:
        return run([*needs, False])
    *of_parameters, sums = run([False, *needs[1:], True])
    collectives.add_up(sums, call.spec.process_group)
    return (run([True] + 4 * [False], sums) if needs[0] else []) + of_parameters


def is_invertible(call: Call) -> bool:
    """Tell whether backward could recover the whitened samples from the output."""
    x, channels = call.input[0], channels_of(call.input, call.form)
    flag = torch.empty((), dtype=torch.bool, device=x.device)
    # The input stays out of it, as it may be a subclass without memory.
    _run(_TEST_INVERTIBILITY, call._replace(input=()), x.dtype, channels, flag)
    return bool(flag)


def update(op: Any, rule: Update, packings: Packings, state: State, statistics: Tensor) -> None:
    """Move the running statistics by an op of UPDATE_SCHEMA. Within a backward it does nothing."""
    (momentum, correction, eps), (_, _, mean_packing, cov_packing) = rule, packings
    momenta = (None, momentum) if isinstance(momentum, Tensor) else (momentum, None)
    # Inductor cannot compile an op that writes to a complex tensor, or to a view of one.
    by_copy = mean_packing == Packing.COMPLEX and torch.compiler.is_compiling()
    mean = (unpack(state.running_mean, mean_packing).clone(),) if by_copy else state.running_mean
    codes = int(Packing.NATIVE if by_copy else mean_packing), int(cov_packing)
    written = list(mean), list(state.running_cov), list(state.counters)
    op(statistics, *written, *codes, *momenta, correction, float(eps))
    if by_copy:
        state.running_mean[0].copy_(torch.view_as_complex(mean[0]))
