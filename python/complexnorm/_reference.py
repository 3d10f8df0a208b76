"""The layer in plain PyTorch.

This is the specification of the kernels, the fallback where there are none, and the route for
torch.func, forward AD, higher derivatives and ONNX. It keeps to the kernels' scheme: statistics and
algebra in float64, then centre, scale and multiply in at least float32.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._call import Call, Mode, Parameters, Parts, Running
from ._checks import check_state
from ._collectives import DifferentiableGather
from ._forms import join_parts, split_parts
from ._torch_private import is_batched_gradient, under_forward_ad, under_func_transform

# The least determinant, relative to the product of the variances, that rounding can resolve.
_FLOAT64_FLOOR = 2.0**-48
_FLOAT32_FLOOR = 2.0**-22


class Statistics(NamedTuple):
    """Per channel, in float64."""

    samples: Tensor  # (C, 1, 1); 0 with running statistics
    mean: Tensor  # (C, 2)
    covariance: Tensor  # (C, 2, 2), biased and without eps
    whitening: Tensor  # (C, 2, 2)


def unpack(statistics: Tensor) -> Statistics:
    """Name the columns of the kernels' `statistics` tensor."""
    count, mean, covariance, whitening = statistics.split([1, 2, 4, 4], dim=1)
    square = (-1, 2, 2)
    return Statistics(count[:, None], mean, covariance.reshape(square), whitening.reshape(square))


def run(call: Call, centre: bool = True, scale: bool = True) -> Parts:
    batch, parameters, mode, running, eps, _, group = call
    check_state(batch, parameters, *(running[:2] if running else (None, None)))
    re, im = split_parts(batch.parts, mode)
    if mode.batch_statistics or running is None:
        moments = _moments(re, im, mode.channel_dim)
        if group is not None:
            anchors = [tensor for tensor in parameters[:3] if tensor is not None]
            moments = _merge(DifferentiableGather.apply(moments, group, *anchors))
        statistics = _batch_statistics(moments, mode, eps)
    else:
        statistics = _global_statistics(running, mode, eps)
    samples, mean, covariance, whitening = statistics
    applied = Statistics(
        samples,
        mean if centre else torch.zeros_like(mean),
        covariance,
        whitening if scale else _identity(whitening).expand_as(whitening),
    )
    outputs = join_parts(_apply(re, im, applied, parameters, mode), batch.parts, mode)
    if mode.batch_statistics and running is not None:
        update_running(running, statistics)
    return outputs


def _float64(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def _identity(like: Tensor) -> Tensor:
    return torch.eye(2, dtype=like.dtype, device=like.device)


def _moments(re: Tensor, im: Tensor, channel_dim: int) -> Tensor:
    """Count, mean and scatter, as the 1 + 2 + 4 columns of one tensor."""
    x = torch.stack([_float64(part).movedim(channel_dim, 0).flatten(1) for part in (re, im)], dim=1)
    count = torch.ones_like(x[:, 0]).sum(1, keepdim=True)
    pivot = x[:, :, :1].detach().sum(2)  # the first sample, or zero if there is none
    offsets = x - pivot[:, :, None]
    shift = offsets.sum(2) / count.clamp_min(1)
    centred = offsets - shift[:, :, None]
    return torch.cat([count, pivot + shift, (centred @ centred.transpose(1, 2)).flatten(1)], dim=1)


def _merge(gathered: Tensor) -> Tensor:
    """Pool the moments of all ranks, around the mean of the fullest."""
    counts, means, scatters = gathered.split([1, 2, 4], dim=2)
    count = counts.sum(0)
    pivot = means.detach().take_along_dim(counts.argmax(0, keepdim=True), dim=0)[0]
    shift = (counts * (means - pivot)).sum(0) / count.clamp_min(1)
    gaps = means - pivot - shift
    between = (counts * gaps)[..., :, None] * gaps[..., None, :]
    return torch.cat([count, pivot + shift, (scatters + between.flatten(2)).sum(0)], dim=1)


def _batch_statistics(moments: Tensor, mode: Mode, eps: float) -> Statistics:
    count, scatter = moments[:, :1, None].detach(), moments[:, 3:].reshape(-1, 2, 2)
    if not mode.whiten:
        scatter = scatter * _identity(scatter)
    used = scatter / (count - mode.correction).clamp_min(1)
    whitening = _inverse_root(used, eps, _FLOAT64_FLOOR)
    return Statistics(count, moments[:, 1:3], scatter / count.clamp_min(1), whitening)


def _global_statistics(running: Running, mode: Mode, eps: float) -> Statistics:
    stored = _float64(running.cov)
    covariance = (
        (stored + stored.transpose(1, 2)) / 2 if mode.whiten else stored * _identity(stored)
    )
    floor = _FLOAT64_FLOOR if running.cov.dtype == torch.float64 else _FLOAT32_FLOOR
    whitening = _inverse_root(covariance, eps, floor)
    count = torch.zeros_like(covariance[:, :1, :1])
    return Statistics(count, _float64(running.mean).clone(), covariance, whitening)


def _repaired(value: Tensor, clamped: Tensor) -> Tensor:
    """`clamped`, with the derivatives of `value`: the clamps here only undo rounding."""
    return clamped.detach() + (value - value.detach())


def _inverse_root(covariance: Tensor, eps: float, floor: float) -> Tensor:
    """(V + eps I)^(-1/2) = adj(M + s I) / (s t), where s^2 = det M and t^2 = tr M + 2 s."""
    a, b, d = covariance[:, 0, 0], covariance[:, 0, 1], covariance[:, 1, 1]
    a, d = _repaired(a, a.clamp_min(0)), _repaired(d, d.clamp_min(0))
    largest = (a * d).sqrt()
    b = _repaired(b, torch.minimum(torch.maximum(b, -largest), largest))
    bare = a * d - b * b
    det = _repaired(bare, bare.clamp_min(0)) + eps * (a + d + eps)
    s = torch.maximum(det, floor * a * d).sqrt()
    t = (a + d + 2 * eps + 2 * s).sqrt()
    root = torch.stack([d + eps + s, -b, -b, a + eps + s], dim=1) / s[:, None] / t[:, None]
    return root.reshape(-1, 2, 2)


def _frame_scale(whitening: Tensor) -> Tensor:
    """For each part, a power of two near the inverse of its spread, and at most 1."""
    xx, xy, yx, yy = whitening.detach().abs().flatten(1).unbind(1)
    inverse_spread = (xx * yy - xy * yx)[:, None] / torch.stack([yy + xy, yx + xx], dim=1)
    return torch.pow(2.0, inverse_spread.log2().floor().clamp(-126, 0))


def _apply(
    re: Tensor, im: Tensor, statistics: Statistics, parameters: Parameters, mode: Mode
) -> tuple[Tensor, Tensor]:
    real = torch.promote_types(re.dtype, torch.float32)
    weight, bias, slope, negative_slope = parameters

    def spread(per_channel: Tensor) -> Tensor:
        shape = [-1 if axis == mode.channel_dim else 1 for axis in range(re.ndim)]
        return per_channel.to(real).to(re.device).reshape(shape)

    gain = statistics.whitening
    if weight is not None:
        gain = _float64(weight) @ gain if weight.ndim == 3 else _float64(weight)[:, :, None] * gain
    scale = _frame_scale(statistics.whitening)
    held = statistics.mean.detach().to(real).double()  # the rest of the mean goes in the offset
    offset = (gain * (held - statistics.mean)[:, None]).sum(2)
    if bias is not None:
        offset = offset + _float64(bias)
    matrix, shift = gain / scale[:, None], held * scale

    u, v = (x.to(real) * spread(scale[:, k]) - spread(shift[:, k]) for k, x in enumerate((re, im)))
    leak = negative_slope if slope is None else spread(slope)
    outputs = []
    for k in range(2):
        y = u * spread(matrix[:, k, 0]) + (v * spread(matrix[:, k, 1]) + spread(offset[:, k]))
        outputs.append(_activate(y, leak).to(re.dtype))
    return outputs[0], outputs[1]


def _activate(y: Tensor, slope: Tensor | float | None) -> Tensor:
    if slope is None:
        return y
    if not isinstance(slope, Tensor) and slope == 0:
        return y.relu()  # which masks an infinity or a NaN gradient, where a product would not
    return torch.where(y > 0, y, y * slope)


def update_running(running: Running, batch: Statistics) -> None:
    """Move the running statistics, except in channels where that would not give finite values."""
    count, batch_mean, covariance = (field.detach() for field in batch[:3])
    share = running.momentum
    assert share is not None
    share = _float64(share) if isinstance(share, Tensor) else share
    unbias = count / (count - running.correction)
    batch_cov = unbias * (covariance + running.eps * _identity(covariance))
    mean = ((1 - share) * _float64(running.mean) + share * batch_mean).to(running.mean.dtype)
    cov = ((1 - share) * _float64(running.cov) + share * batch_cov).to(running.cov.dtype)
    enough = count.flatten() >= 2
    usable = enough & mean.isfinite().all(1) & cov.isfinite().flatten(1).all(1)
    usable = usable.to(running.mean.device)
    running.mean.copy_(torch.where(usable[:, None], mean.to(usable.device), running.mean))
    running.cov.copy_(torch.where(usable[:, None, None], cov.to(usable.device), running.cov))
    if running.counter is not None:
        running.counter.add_(enough[0].to(running.counter))


def must_run_backward(grad_output: Tensor) -> bool:
    """Whether this backward is being differentiated or batched, which the kernels cannot follow."""
    return (
        torch.is_grad_enabled()
        or under_func_transform()
        or under_forward_ad()
        or is_batched_gradient(grad_output)
    )


def backward(
    grad_outputs: Parts,
    saved: Sequence[Tensor],
    packed_statistics: Tensor,
    parameters: Parameters,
    mode: Mode,
    eps: float,
    needs: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    """Differentiable gradients of the first part, second part, weight, bias and slope."""
    create_graph = torch.is_grad_enabled()

    def isolated(tensor: Tensor) -> Tensor:
        """Stops differentiation here, even if one argument was computed from another."""
        return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()

    with torch.enable_grad():
        # Where no input was saved, the gradients do not depend on it.
        inputs = saved or [
            torch.zeros(g.shape, dtype=g.dtype, device=g.device) for g in grad_outputs
        ]
        parts = tuple(isolated(part) for part in inputs)
        weight, bias, slope = (p if p is None else isolated(p) for p in parameters[:3])
        re, im = split_parts(parts, mode)
        if mode.batch_statistics:
            statistics = _batch_statistics(_moments(re, im, mode.channel_dim), mode, eps)
        else:
            statistics = unpack(packed_statistics)
        tracked = Parameters(weight, bias, slope, parameters.negative_slope)
        outputs = join_parts(_apply(re, im, statistics, tracked, mode), parts, mode)

    arguments = (*(*parts, None)[:2], weight, bias, slope)
    wanted = [x if need else None for x, need in zip(arguments, (needs[0], *needs), strict=True)]
    present = [x for x in wanted if x is not None]
    found = iter(torch.autograd.grad(outputs, present, grad_outputs, create_graph=create_graph))
    return tuple(None if x is None else next(found) for x in wanted)
