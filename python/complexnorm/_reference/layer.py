"""Forward and backward, for calls whose state is in native shapes. docs/maths.md derives them.

z = R (x - mean)        y = activation(W z + bias)
h = W^T g               dx = R (h - mean(h) - K z), where K follows from H = mean(h z^T)
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._core import collectives
from .._core.call import GROUP, RMS, ROWS, SPLIT, WHITEN, BackwardCall, Call, Gradients, Settings
from .._core.packing import Tensors
from .algebra import Columns, compose, diagonal_matrix, evaluate, times
from .arrangement import Arrangement
from .centring import Centring
from .parameters import Parameters
from .precision import beside_float64
from .statistics import (
    Count,
    Moments,
    at_least_one,
    batch_whitening,
    count_along,
    moments_of,
    running_whitening,
)


class Result(NamedTuple):
    output: Tensors
    statistics: Tensor  # for `backward`
    moments: Moments | None  # of the batch, if its statistics were used


def forward(call: Call) -> Result:
    """Autograd can differentiate it. Running statistics may come as `call.statistics`."""
    settings, moments = call.settings, None
    arrangement = Arrangement(call.input, settings)
    x = arrangement.samples(call.input)
    if settings.batch_statistics or call.statistics is None:
        if settings.batch_statistics:
            moments = moments_of(x, arrangement, settings)
            mean, whitening = moments.mean, batch_whitening(moments, settings)
        else:
            mean, cov = map(arrangement.spread, call.running_mean + call.running_cov)
            mean, whitening = beside_float64(mean).double(), running_whitening(cov, settings)
        if not settings.scale:
            whitening = diagonal_matrix(*torch.ones_like(mean).unbind())
        centring = Centring.of(mean, whitening, arrangement.real, x.device)
    elif call.statistics.ndim == 2:
        centring = Centring.of_kernels(
            arrangement.spread(call.statistics), arrangement.real, x.device
        )
    else:
        centring = Centring(call.statistics)

    parameters = Parameters(call, arrangement)
    y = _before_activation(centring.centre(x, arrangement), centring, parameters, settings)
    statistics = centring.table
    if moments is not None and isinstance(moments.samples, Tensor) and settings.process_group:
        statistics = torch.cat(
            [statistics, moments.samples.to(statistics).expand_as(statistics[:1])]
        )
    return Result(arrangement.result(parameters.activate(y)), statistics, moments)


def _before_activation(
    centred: Tensor, centring: Centring, parameters: Parameters, settings: Settings
) -> Tensor:
    to_white, weight = centring.to_white(not settings.centre), parameters.weight()
    if weight is None:
        return sum(parameters.bias(), evaluate(to_white.unbind(), centred))
    affine = weight.unbind() + parameters.bias()
    if settings.pooling == ROWS:  # where each sample of a set has its own weight
        return evaluate(affine, evaluate(to_white.unbind(), centred))
    return evaluate(compose(affine, to_white), centred)


def backward(call: BackwardCall) -> Gradients:
    """In closed form, from the input and `Result.statistics`."""
    settings, gradients = call.settings, Gradients()
    needs_input, needs_weight, needs_bias, needs_slope = call.needs
    arrangement = Arrangement(call.saved or call.grad_output, settings)
    parameters, centring = Parameters(call, arrangement), Centring(call.statistics)
    g = arrangement.planar(arrangement.samples(call.grad_output), arrangement.real)
    weight, whitening, dx = parameters.weight(), None, None

    if call.saved:
        centred = centring.centre(arrangement.samples(call.saved), arrangement)
        to_white = centring.to_white(not settings.centre)
        if parameters.slope is not None:
            before = _before_activation(centred, centring, parameters, settings)
            if needs_slope:
                gradients.slope = parameters.slope_gradient(g * before.clamp(max=0))
            g = parameters.through_activation(before, g)
        if settings.pooling == ROWS:
            if needs_weight or needs_bias:
                z = evaluate(to_white.unbind(), centred)
                sums = arrangement.sum_each(_products(g, z), arrangement.other_axes)
                parameters.set_gradients(gradients, sums, call.needs)
            if weight is not None:
                g, weight = evaluate(weight.unbind(1), g), None

        sums = arrangement.sum_each(_products(g, centred), arrangement.cell_axes)
        sums = _with_white_samples(sums, to_white)
        if settings.pooling != ROWS:
            own = sums.sum(2, keepdim=True) if settings.pooling == GROUP else sums
            parameters.set_gradients(gradients, own, call.needs)
        if settings.process_group is None:
            count: Count = count_along(g, arrangement.pooled_axes)
        else:
            count, sums = call.statistics[-1, 0], _over_all_ranks(sums, settings.process_group)
        if needs_input and settings.batch_statistics:
            sums = sums if weight is None else times(weight.unbind(1), sums)
            if settings.set_channels > 1:
                sums = sums.sum(arrangement.member_axis, keepdim=True)
            whitening = centring.whitening()
            from_z = _through_statistics(sums, count, whitening, settings)
            dx = evaluate(compose(from_z, centring.to_white()), centred)
    elif needs_bias:  # with running statistics and a frozen weight, no sample was needed
        sums = arrangement.sum_each([g], arrangement.other_axes)
        parameters.set_gradients(gradients, sums, call.needs)

    if needs_input:
        gain = centring.whitening() if whitening is None else whitening
        gain = gain if weight is None else times(gain.unbind(), weight.transpose(0, 1))
        gradients.input = arrangement.result(evaluate(gain.unbind(), g, added_to=dx))
    return gradients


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


def _through_statistics(sums: Tensor, count: Count, r: Tensor, settings: Settings) -> Columns:
    """The map z -> -R (K z + mean(h)), from a set's sums of h z^T and of h."""
    h, mean = (sums / -at_least_one(count)).split_with_sizes([2, 1])
    if settings.correction:
        h = h * count / at_least_one(count - settings.correction)
    columns = r.unbind()
    if not settings.scale:
        k = torch.zeros_like(h)
    elif settings.statistic == WHITEN:  # K solves S K + K S = H S + S H^T, where S = R^-1
        transposed = h.transpose(0, 1)
        trace = (columns[0][0] + columns[1][1]).clamp_min(torch.finfo(r.dtype).tiny)
        k = transposed + times((r / trace).unbind(), h - transposed)
    elif settings.statistic == SPLIT:
        k = diagonal_matrix(h[0, 0], h[1, 1])
    else:
        k = diagonal_matrix(*[h[0, 0] + h[1, 1]] * 2)
    takes_mean_out = settings.centre and settings.statistic != RMS
    return times(columns, torch.cat([k, mean]) if takes_mean_out else k).unbind()
