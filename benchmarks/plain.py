"""The textbook layers on two real tensors: what people paste into their projects."""

import torch
from torch import Tensor, nn

Pair = tuple[Tensor, Tensor]


def _inverse_root(a: Tensor, b: Tensor, d: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    s = (a * d - b * b).sqrt()
    norm = 1 / (s * (a + d + 2 * s).sqrt())
    return (d + s) * norm, -b * norm, (a + s) * norm


class PlainComplexBatchNorm(nn.Module):
    """Training mode only. Like ours, it has a full weight and keeps running statistics."""

    running: Tensor

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__()
        self.eps, self.momentum = eps, momentum
        self.weight = nn.Parameter(torch.eye(2).reshape(4, 1).repeat(1, channels))
        self.bias = nn.Parameter(torch.zeros(2, channels))
        self.register_buffer("running", torch.zeros(5, channels))

    def forward(self, parts: Pair) -> Pair:
        re, im = (part.to(self.weight.dtype) for part in parts)
        axes, shape = [0, *range(2, re.ndim)], [1, re.shape[1]] + [1] * (re.ndim - 2)
        mean_re, mean_im = re.mean(axes, keepdim=True), im.mean(axes, keepdim=True)
        re, im = re - mean_re, im - mean_im
        a, b, d = ((u * v).mean(axes, keepdim=True) for u, v in ((re, re), (re, im), (im, im)))
        with torch.no_grad():
            self.running.lerp_(torch.stack([mean_re, mean_im, a, b, d]).flatten(1), self.momentum)

        rr, ri, ii = _inverse_root(a + self.eps, b, d + self.eps)
        w_rr, w_ri, w_ir, w_ii = self.weight.reshape(4, *shape)
        bias_re, bias_im = self.bias.reshape(2, *shape)
        y_re = (w_rr * rr + w_ri * ri) * re + (w_rr * ri + w_ri * ii) * im + bias_re
        y_im = (w_ir * rr + w_ii * ri) * re + (w_ir * ri + w_ii * ii) * im + bias_im
        return y_re.to(parts[0].dtype), y_im.to(parts[0].dtype)


class PlainPerSampleNorm(nn.Module):
    """A group norm on `ndim` axes, or without `groups` a layer norm on the last axis."""

    def __init__(self, channels: int, groups: int | None, ndim: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.groups, self.eps = groups, eps
        shape = (channels, *[1] * (ndim - 2)) if groups else (channels,)
        self.weight = nn.Parameter(torch.stack([x.repeat(shape) for x in torch.eye(2).flatten()]))
        self.bias = nn.Parameter(torch.zeros(2, *shape))

    def forward(self, parts: Pair) -> Pair:
        re, im = (x.reshape(len(x), self.groups, -1) if self.groups else x for x in parts)
        re, im = re - re.mean(-1, keepdim=True), im - im.mean(-1, keepdim=True)
        a, b, d = ((u * v).mean(-1, keepdim=True) for u, v in ((re, re), (re, im), (im, im)))
        rr, ri, ii = _inverse_root(a + self.eps, b, d + self.eps)
        re, im = (z.reshape_as(parts[0]) for z in (rr * re + ri * im, ri * re + ii * im))
        (w_rr, w_ri, w_ir, w_ii), (bias_re, bias_im) = self.weight, self.bias
        return w_rr * re + w_ri * im + bias_re, w_ir * re + w_ii * im + bias_im


class PlainRmsNorm(nn.Module):
    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps, self.weight = eps, nn.Parameter(torch.ones(channels))

    def forward(self, parts: Pair) -> Pair:
        re, im = parts
        scale = ((re * re + im * im).mean(-1, keepdim=True) + self.eps).rsqrt()
        return re * scale * self.weight, im * scale * self.weight
