"""Forward and backward, for calls whose state is in native shapes. docs/maths.md derives them.

z = R (x - mean)        y = activation(W z + bias)
h = W^T g               dx = R (h - mean(h) - K z), where K follows from H = mean(h z^T)
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from ..._core import collectives
from ..._core.call import GROUP, RMS, ROWS, SPLIT, WHITEN, Backward, Call, Result, Spec, State
from ..._core.packing import Tensors
from ..._core.torch_private import without_view_tracking
from .algebra import (
    Columns,
    beside_float64,
    compose,
    diagonal_matrix,
    evaluate,
    may_overwrite,
    times,
)
from .arrangement import Arrangement, Parameters
from .statistics import (
    Centring,
    Count,
    Moments,
    at_least_one,
    batch_whitening,
    count_along,
    moments_of,
    running_whitening,
)


def cheaply(samples: Tensors) -> AbstractContextManager[None]:
    """Spare the operations torch's bookkeeping, unless someone is watching them."""
    return without_view_tracking() if may_overwrite(samples[0]) else nullcontext()


def forward(call: Call, saved: Tensor | None = None) -> tuple[Result, Moments | None]:
    """Return the result, which autograd can differentiate, and the batch's moments if it used them.

    The statistics that an earlier forward has `saved` can stand in for the running ones.
    """
    spec, moments = call.spec, None
    arrangement = Arrangement(call.input, call.form, spec)
    x = arrangement.samples(call.input)
    if x.dtype != arrangement.real and not may_overwrite(x):
        x = x.to(arrangement.real)  # once, so that autograd rounds the sum of its gradients once
    if spec.batch_statistics or saved is None:
        if spec.batch_statistics:
            moments = moments_of(x, arrangement, spec)
            mean, whitening = moments.mean, batch_whitening(moments, spec)
        else:
            mean, cov = map(arrangement.spread, call.state.running_mean + call.state.running_cov)
            mean, whitening = beside_float64(mean).double(), running_whitening(cov, spec)
        if not spec.scale:
            whitening = diagonal_matrix(*torch.ones_like(mean).unbind())
        centring = Centring.of(mean, whitening, arrangement.real, x.device)
    elif saved.ndim == 2:
        centring = Centring.of_kernels(arrangement.spread(saved), arrangement.real, x.device)
    else:
        centring = Centring(saved)

    parameters = Parameters(call, arrangement)
    y = _before_activation(centring.centre(x, arrangement), centring, parameters, spec)
    statistics = centring.table
    if moments is not None and isinstance(moments.samples, Tensor) and spec.process_group:
        statistics = torch.cat(
            [statistics, moments.samples.to(statistics).expand_as(statistics[:1])]
        )
    return Result(arrangement.result(parameters.activate(y)), statistics), moments


def _before_activation(
    centred: Tensor, centring: Centring, parameters: Parameters, spec: Spec
) -> Tensor:
    to_white, weight = centring.to_white(not spec.centre), parameters.weight()
    if weight is None:
        return sum(parameters.bias(), evaluate(to_white.unbind(), centred))
    affine = weight.unbind() + parameters.bias()
    if spec.pooling == ROWS:  # where each sample of a set has its own weight
        return evaluate(affine, evaluate(to_white.unbind(), centred))
    return evaluate(compose(affine, to_white), centred)


def backward(backward: Backward) -> list[Tensor]:
    """Compute the gradients in closed form, from the input and the forward's statistics."""
    with cheaply(backward.grad_output):
        return _backward(backward.call, backward.statistics, backward.grad_output, backward.needs)


def _backward(call: Call, saved: Tensor, grad_output: Tensors, needs: list[bool]) -> list[Tensor]:
    spec, (needs_input, needs_weight, needs_bias, needs_slope) = call.spec, needs
    arrangement = Arrangement(call.input or grad_output, call.form, spec)
    parameters, centring = Parameters(call, arrangement), Centring(saved)
    g = arrangement.planar(arrangement.samples(grad_output), arrangement.real)
    weight, whitening, dx = parameters.weight(), None, None
    of_affine, of_slope = [], []

    if call.input:
        centred = centring.centre(arrangement.samples(call.input), arrangement)
        to_white = centring.to_white(not spec.centre)
        if parameters.slope is not None:
            before = _before_activation(centred, centring, parameters, spec)
            if needs_slope:
                of_slope = [parameters.slope_gradient(g * before.clamp(max=0))]
            g = parameters.through_activation(before, g)
        if spec.pooling == ROWS:
            if needs_weight or needs_bias:
                z = evaluate(to_white.unbind(), centred)
                sums = arrangement.sum_each(_products(g, z), arrangement.other_axes)
                of_affine = parameters.gradients(sums, needs_weight, needs_bias)
            if weight is not None:
                g, weight = evaluate(weight.unbind(1), g), None

        sums = arrangement.sum_each(_products(g, centred), arrangement.cell_axes)
        sums = _with_white_samples(sums, to_white)
        if spec.pooling != ROWS:
            own = sums.sum(2, keepdim=True) if spec.pooling == GROUP else sums
            of_affine = parameters.gradients(own, needs_weight, needs_bias)
        if spec.process_group is None:
            count: Count = count_along(g, arrangement.pooled_axes)
        else:
            count, sums = saved[-1, 0], _over_all_ranks(sums, spec.process_group)
        if needs_input and spec.batch_statistics:
            sums = sums if weight is None else times(weight.unbind(1), sums)
            if spec.set_channels > 1:
                sums = sums.sum(arrangement.member_axis, keepdim=True)
            whitening = centring.whitening()
            from_z = _through_statistics(sums, count, whitening, spec)
            dx = evaluate(compose(from_z, centring.to_white()), centred)
    elif needs_bias:  # with running statistics and a frozen weight, no sample was needed
        sums = arrangement.sum_each([g], arrangement.other_axes)
        of_affine = parameters.gradients(sums, needs_weight, needs_bias)

    if not needs_input:
        return of_affine + of_slope
    gain = centring.whitening() if whitening is None else whitening
    gain = gain if weight is None else times(gain.unbind(), weight.transpose(0, 1))
    return [*arrangement.result(evaluate(gain.unbind(), g, added_to=dx)), *of_affine, *of_slope]


def _products(g: Tensor, v: Tensor) -> Iterator[Tensor]:
    """The two columns of g v^T, and then g."""
    for part in v.unbind():
        yield g * part
    yield g


def _with_white_samples(sums: Tensor, to_white: Tensor) -> Tensor:
    """From the sums of `_products` of centred samples to those of the whitened ones."""
    products = (to_white.unsqueeze(2) * sums.unsqueeze(1)).sum(0)
    return torch.cat([products, sums[2:]])


def _over_all_ranks(sums: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Ranks send what the kernels send: for each channel the product's rows, and then g's sum."""
    xx, yx, xy, yy, re, im = beside_float64(sums).double().flatten(0, 1).unbind()
    message = torch.stack([xx, xy, yx, yy, re, im], -1)
    collectives.add_up(message, group)
    xx, xy, yx, yy, re, im = message.to(sums).unbind(-1)
    return torch.stack([xx, yx, xy, yy, re, im]).view_as(sums)


def _through_statistics(sums: Tensor, count: Count, r: Tensor, spec: Spec) -> Columns:
    """The map z -> -R (K z + mean(h)), from a set's sums of h z^T and of h."""
    h, mean = (sums / -at_least_one(count)).split_with_sizes([2, 1])
    if spec.correction:
        h = h * count / at_least_one(count - spec.correction)
    columns = r.unbind()
    if not spec.scale:
        k = torch.zeros_like(h)
    elif spec.statistic == WHITEN:  # K solves S K + K S = H S + S H^T, where S = R^-1
        transposed = h.transpose(0, 1)
        trace = (columns[0][0] + columns[1][1]).clamp_min(torch.finfo(r.dtype).tiny)
        k = transposed + times((r / trace).unbind(), h - transposed)
    elif spec.statistic == SPLIT:
        k = diagonal_matrix(h[0, 0], h[1, 1])
    else:
        k = diagonal_matrix(*[h[0, 0] + h[1, 1]] * 2)
    takes_mean_out = spec.centre and spec.statistic != RMS
    return times(columns, torch.cat([k, mean]) if takes_mean_out else k).unbind()


def backward_by_autograd(backward: Backward) -> list[Tensor]:
    """Repeat the forward under autograd, for a backward that is differentiated again or batched."""
    call, statistics, grad_output, needs, _ = backward
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Where no input was saved, the gradients do not depend on it.
        samples = call.input or [
            torch.zeros(g.shape, dtype=g.dtype, device=g.device) for g in grad_output
        ]
        arguments = [tuple(map(_isolated, each)) for each in (samples, *call.differentiable()[1:])]
        input, weight, bias, slope = arguments
        repeat = Call(input, call.form, call.spec, State(weight, bias, slope=slope))
        result, _ = forward(repeat.unpacked(), statistics)
    wanted = [t for each, need in zip(arguments, needs, strict=True) if need for t in each]
    return list(torch.autograd.grad(result.output, wanted, grad_output, create_graph=create_graph))


def _isolated(tensor: Tensor) -> Tensor:
    """Stops differentiation here, even if one argument was computed from another."""
    if tensor.requires_grad:
        return tensor.view_as(tensor)
    return tensor.detach() + torch.zeros((), requires_grad=True)  # vmap forbids requires_grad_()
