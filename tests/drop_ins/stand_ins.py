"""Layers that people paste from research repositories, written here from their descriptions.

test_recordings.py checks each against what the real layer gave.
"""

import torch
from torch import nn


def whiten(re, im, rr, ri, ii):
    """The textbook formula, with its cancelling determinant."""
    s = (rr * ii - ri * ri).sqrt()
    st = s * (rr + ii + 2 * s).sqrt()
    return ((ii + s) * re - ri * im) / st, ((rr + s) * im - ri * re) / st


class Whitening(nn.Module):
    """Works on channels last. Like the originals, it leaves the graph on its running statistics."""

    weights = biases = means = covariances = ()  # names; matrices in the order rr, ri, ii
    eps_is_stored = False

    def values(self, names):
        tensors = [getattr(self, name) for name in names]
        return tensors[0].chunk(2) if len(tensors) == 1 else tensors

    def normalize(self, re, im):
        axes = tuple(range(re.ndim - 1))
        from_batch = self.training or not self.track_running_stats
        mean = [re.mean(axes), im.mean(axes)] if from_batch else self.values(self.means)
        re, im = re - mean[0], im - mean[1]
        if from_batch:
            eps = self.eps * self.eps_is_stored
            cov = [(re * re).mean(axes) + eps, (re * im).mean(axes), (im * im).mean(axes) + eps]
        else:
            cov = self.values(self.covariances)
        if self.training and self.track_running_stats:
            self.remember(mean, cov)
        eps = 0 if self.eps_is_stored else self.eps
        re, im = whiten(re, im, cov[0] + eps, cov[1], cov[2] + eps)
        if getattr(self, self.weights[0]) is None:
            return re, im
        (rr, ri, ii), bias = self.values(self.weights), self.values(self.biases)
        return rr * re + ri * im + bias[0], ri * re + ii * im + bias[1]

    def remember(self, mean, cov):
        self.num_batches_tracked += 1
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        mean = [torch.cat(mean)] if len(self.means) == 1 else mean
        for name, new in zip(self.means + self.covariances, mean + cov, strict=True):
            setattr(self, name, getattr(self, name).lerp(new, share))


class SeDcunet(Whitening):
    weights, biases = ("Wrr", "Wri", "Wii"), ("Br", "Bi")
    means, covariances = ("RMr", "RMi"), ("RVrr", "RVri", "RVii")

    def __init__(self, num_features, eps=1e-5, momentum=0.1, affine=True, track_running_stats=True):
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        for name in self.weights + self.biases + self.means + self.covariances:
            tensor = torch.full((num_features,), float(name.endswith(("rr", "ii"))))
            if name.startswith("R"):
                self.register_buffer(name, tensor if track_running_stats else None)
            else:
                self.register_parameter(name, nn.Parameter(tensor) if affine else None)
        counter = torch.tensor(0) if track_running_stats else None
        self.register_buffer("num_batches_tracked", counter)
        if affine:
            nn.init.uniform_(self.Wri, -0.9, 0.9)

    def on_axis_1(self, re, im):
        return tuple(y.movedim(-1, 1) for y in self.normalize(re.movedim(1, -1), im.movedim(1, -1)))

    def forward(self, xr, xi):
        return self.on_axis_1(xr, xi)


class Dccrn(SeDcunet):
    def __init__(self, num_features, *args, complex_axis=1, **kwargs):
        super().__init__(num_features // 2, *args, **kwargs)
        self.complex_axis = complex_axis

    def forward(self, inputs):
        return torch.cat(self.on_axis_1(*inputs.chunk(2, self.complex_axis)), self.complex_axis)


class EspnetDcunet(SeDcunet):
    def __init__(self, num_features, track_running_stats=False, **kwargs):
        super().__init__(num_features, track_running_stats=track_running_stats, **kwargs)

    def forward(self, x):
        return torch.complex(*self.on_axis_1(x.real, x.imag))


class Speechbrain(Whitening):
    weights, biases = ("gamma_rr", "gamma_ri", "gamma_ii"), ("beta",)
    means, covariances = ("moving_mean",), ("moving_Vrr", "moving_Vri", "moving_Vii")
    eps_is_stored = True

    def __init__(self, input_size, dim=-1, eps=1e-4, momentum=0.1, track_running_stats=True):
        super().__init__()
        self.num_complex_features = c = input_size // 2
        self.dim, self.eps, self.momentum = dim, eps, momentum
        self.scale, self.center, self.track_running_stats = True, True, track_running_stats
        matrix = {"rr": 0.5**0.5, "ii": 0.5**0.5, "ri": 0.0}
        buffers = {"num_batches_tracked": torch.tensor(0)}
        for entry, value in matrix.items():
            self.register_parameter(f"gamma_{entry}", nn.Parameter(torch.full((c,), value)))
            buffers[f"moving_V{entry}"] = torch.full((c,), value)
        self.beta = nn.Parameter(torch.zeros(2 * c))
        for name, buffer in {**buffers, "moving_mean": torch.zeros(2 * c)}.items():
            self.register_buffer(name, buffer if track_running_stats else None)

    def forward(self, input):
        halves = input.movedim(self.dim, -1).chunk(2, -1)
        return torch.cat(self.normalize(*halves), -1).movedim(-1, self.dim)


class Split(nn.Module):
    """Two real batch norms, on a complex tensor."""

    parts = ()

    def __init__(self, *args, **kwargs):
        super().__init__()
        for name in self.parts:
            self.add_module(name, nn.BatchNorm2d(*args, **kwargs))

    def on_parts(self, *parts):
        return [getattr(self, name)(part) for name, part in zip(self.parts, parts, strict=True)]

    def forward(self, x):
        return torch.complex(*self.on_parts(x.real, x.imag))


class Asteroid(Split):
    parts = ("re_module", "im_module")


class ComplexNN(Split):
    parts = ("real_bn", "imag_bn")

    def forward(self, inp):
        return super().forward(inp)


class Frcrn(Split):
    parts = ("bn_re", "bn_im")

    def forward(self, x):
        return torch.stack(self.on_parts(*x.unbind(-1)), -1)


class Pheepa(Frcrn):
    parts = ("real_b", "im_b")
