"""The private ops whose kernels are in C++ (csrc/binding/private_ops.cpp), and their callers.

They have no autograd, so a compiled graph runs them without any Python. They are never stored, and
may change in any release.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import collectives
from .._core.call import Backward, Call, Form, Result, Spec, State, Update, channels_of
from .._core.packing import Packing, Packings, unpack

library = torch.library.Library("complexnorm", "FRAGMENT")

OPERANDS = "Tensor[] input, Tensor[] state, int[] codes, float eps, float? negative_slope"
_UPDATED = (
    "Tensor(b!)[] running_mean, Tensor(c!)[] running_cov, Tensor(d!)[] counters, int mean_packing, "
    "int cov_packing, float? momentum, Tensor? momentum_tensor, int correction, float stored_eps"
)
UPDATE_SCHEMA = f"(Tensor statistics, {_UPDATED}) -> ()"


class Codes(NamedTuple):
    """The integers among a call's settings. csrc/binding/codes.h has the same order."""

    layout: int
    channel_dim: int
    pooling: int
    set_channels: int
    statistic: int
    correction: int
    batch_statistics: int
    weight_packing: int
    bias_packing: int
    mean_packing: int
    cov_packing: int
    # The numbers of tensors in the list `state`.
    weights: int
    biases: int
    slopes: int
    means: int
    covs: int


def operands_of(call: Call) -> tuple[Any, ...]:
    """List the values of OPERANDS."""
    input, form, spec, state = call
    mean, cov = ((), ()) if spec.batch_statistics else (state.running_mean, state.running_cov)
    roles = state.weight, state.bias, state.slope, mean, cov
    codes = (
        form.layout,
        form.channel_dim,
        spec.pooling,
        spec.set_channels,
        spec.statistic,
        spec.correction,
        int(spec.batch_statistics),
        *map(int, spec.packings),
        *map(len, roles),
    )
    slope = None if spec.negative_slope is None else float(spec.negative_slope)
    return input, sum(roles, ()), codes, float(spec.eps), slope


def call_of(
    input: Sequence[Tensor],
    state: Sequence[Tensor],
    codes: Sequence[int],
    eps: float,
    negative_slope: float | None,
) -> Call:
    """Invert `operands_of`."""
    code, tensors = Codes(*codes), iter(state)
    counts = code.weights, code.biases, code.slopes, code.means, code.covs
    weight, bias, slope, mean, cov = [tuple(islice(tensors, count)) for count in counts]
    spec = Spec(
        eps,
        code.statistic,
        code.pooling,
        code.set_channels,
        batch_statistics=bool(code.batch_statistics),
        packings=Packings(
            code.weight_packing, code.bias_packing, code.mean_packing, code.cov_packing
        ),
        correction=code.correction,
        negative_slope=negative_slope,
    )
    form = Form(code.layout, code.channel_dim)
    return Call(tuple(input), form, spec, State(weight, bias, mean, cov, slope=slope))


def split_operands(arguments: Sequence[Any]) -> tuple[Call, Sequence[Any]]:
    """Read the OPERANDS with which an op's arguments begin. Return their call, and the rest."""
    input, state, codes, eps, negative_slope, *rest = arguments
    return call_of(input, state, codes, eps, negative_slope), rest


def empty_results(call: Call) -> list[Tensor]:
    """Make tensors like a forward's output and its statistics."""
    statistics = call.input[0].new_empty(call.statistics_shape(), dtype=torch.float64)
    return [*map(torch.empty_like, call.input), statistics]


def fake_forward(*arguments: Any) -> list[Tensor]:
    call, _ = split_operands(arguments)
    return empty_results(call)


def _fake_backward(*arguments: Any) -> list[Tensor]:
    call, (statistics, grad_output, needs, *_) = split_operands(arguments)
    input, weight, bias, slope = call.differentiable()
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
_WRITTEN = OPERANDS.replace("Tensor[] input", "Tensor(a!)[] input")
_IN_PLACE = define("_forward_in_place", f"({_WRITTEN}, Tensor? gathered, {_UPDATED}) -> Tensor")
_MOMENTS = define("_moments", f"({OPERANDS}) -> Tensor")
_BACKWARD = define(
    "_backward",
    f"({OPERANDS}, Tensor statistics, Tensor[] grad_output, bool[] needs, bool from_output, "
    "Tensor? all_sums) -> Tensor[]",
    _fake_backward,
)
_TEST_INVERTIBILITY = define(
    "_test_invertibility",
    f"({OPERANDS}, ScalarType dtype, int channels, Tensor? moments, Tensor(a!) flag) -> ()",
)
UPDATE = define("_update", UPDATE_SCHEMA, lambda *arguments: None)


def run_op(op: Any, *arguments: Any) -> Any:
    """Call an op, and give an exception back the type that it may have lost in the stable ABI."""
    try:
        return op(*arguments)
    except RuntimeError as error:
        if "complexnorm could not allocate" in str(error):
            raise torch.OutOfMemoryError(str(error)) from None
        if str(error).startswith("complexnorm: expected"):
            raise ValueError(str(error)) from None
        raise


def _run(op: Any, call: Call, *arguments: Any) -> Any:
    return run_op(op, *operands_of(call), *arguments)


def moments_of(call: Call) -> Tensor:
    """Return each channel's count, mean and M2, over this rank's input."""
    return _run(_MOMENTS, call)  # type: ignore[no-any-return]


def forward(call: Call, moments: Tensor | None = None) -> Result:
    """Run the kernels, outside autograd. Only in place does that include the update.

    `moments` are the input's, if the caller has them already.
    """
    group = call.spec.process_group
    gathered = moments if call.spec.batch_statistics else None
    if group is not None:
        own = moments_of(call) if moments is None else moments
        gathered = collectives.gather(own, group).flatten(0, 1)
    if call.spec.inplace:
        rule, state = (call.spec.update, call.state) if call.spec.update else (Update(0.0), State())
        updated = _updated(rule, call.spec.packings, state)
        return Result(call.input, _run(_IN_PLACE, call, gathered, *updated))
    *output, statistics = _run(_FORWARD, call, gathered)
    return Result(tuple(output), statistics)


def backward(backward: Backward) -> list[Tensor]:
    call, statistics, grad_output, needs, from_output = backward

    def run(needs: list[bool], all_sums: Tensor | None = None) -> list[Tensor]:
        return _run(_BACKWARD, call, statistics, grad_output, needs, from_output, all_sums)  # type: ignore[no-any-return]

    if call.spec.process_group is None:
        return run([*needs, False])
    # The last of the needs asks for this rank's sums, which are then added up over all ranks.
    needs_input, *needs_parameters = needs
    *of_parameters, sums = run([False, *needs_parameters, True])
    collectives.add_up(sums, call.spec.process_group)
    return (run([True, False, False, False, False], sums) if needs_input else []) + of_parameters


def is_invertible(call: Call, moments: Tensor | None = None) -> bool:
    """Tell whether backward could recover the whitened samples from the output."""
    x, channels = call.input[0], channels_of(call.input, call.form)
    flag = torch.empty((), dtype=torch.bool, device=x.device)
    _run(_TEST_INVERTIBILITY, call._replace(input=()), x.dtype, channels, moments, flag)
    return bool(flag)


def update(op: Any, rule: Update, packings: Packings, state: State, statistics: Tensor) -> None:
    """Move the running statistics by an op of UPDATE_SCHEMA. A checkpoint's repeat does not."""
    # Inductor cannot compile an op that writes to a complex tensor, or to a view of one.
    if packings.running_mean == Packing.COMPLEX and torch.compiler.is_compiling():
        mean = unpack(state.running_mean, Packing.COMPLEX).clone()
        packings = packings._replace(running_mean=Packing.NATIVE)
        update(op, rule, packings, state._replace(running_mean=(mean,)), statistics)
        state.running_mean[0].copy_(torch.view_as_complex(mean))
    else:
        op(statistics, *_updated(rule, packings, state))


def _updated(rule: Update, packings: Packings, state: State) -> tuple[Any, ...]:
    """List the values of _UPDATED."""
    momenta = (None, rule.momentum) if isinstance(rule.momentum, Tensor) else (rule.momentum, None)
    written = map(list, (state.running_mean, state.running_cov, state.counters))
    return (
        *written,
        int(packings.running_mean),
        int(packings.running_cov),
        *momenta,
        rule.correction,
        float(rule.eps),
    )
