"""The layer by its definition: an eigendecomposition in float64, differentiated by autograd.

It shares no formula with the package. Its gradients need distinct eigenvalues.

It computes on the CPU and returns results on the input's device. On a GPU, eigh is reported to
refuse very many matrices, and the sanitizers would be checking cuSOLVER and cuBLAS as well.
"""

import torch


def sample(shape, device="cpu", dtype=torch.complex64, seed=0):
    """Well-conditioned data with a mean, unequal variances and a correlation."""
    re, im = torch.randn(2, *shape, dtype=torch.float64, generator=_generator(seed))
    return torch.complex(1.5 * re + 0.3, 0.5 * re + 0.7 * im - 0.4).to(device, dtype)


def random_state(channels, device="cpu", dtype=torch.float32, seed=0):
    """The tensor arguments of complex_batch_norm, with nothing symmetric that need not be."""
    noise = torch.rand(4, channels, 2, 2, dtype=torch.float64, generator=_generator(seed)) - 0.5
    root = torch.eye(2) + 0.6 * noise[1]
    state = {
        "running_mean": noise[0, :, 0],
        "running_cov": root @ root.mT,
        "weight": torch.eye(2) + 0.8 * noise[2],
        "bias": noise[3, :, 0],
    }
    return {name: value.to(device, dtype).contiguous() for name, value in state.items()}


def randomize(layer, seed=0):
    """Give a native layer the values of random_state."""
    for name, value in random_state(layer.num_features, seed=seed).items():
        target = getattr(layer, name)
        if target is not None:
            value = value if value.ndim == target.ndim else value.diagonal(0, 1, 2)
            target.data.copy_(value if value.ndim == target.ndim else value[:, 0])
    return layer


def _generator(seed):
    return torch.Generator().manual_seed(seed)


def _exact(tensor):
    return tensor.cpu().double()


def _columns(z, channel_dim):
    rows = z.cpu().to(torch.complex128).movedim(channel_dim, 0).flatten(1)
    return torch.stack([rows.real, rows.imag], 1)  # (C, 2, n)


def moments(z, channel_dim=1, correction=0):
    x = _columns(z, channel_dim)
    mean = x.mean(2)
    centred = x - mean[:, :, None]
    cov = centred @ centred.mT / (x.shape[2] - correction)
    return mean.to(z.device), cov.to(z.device)


def whitening_of(cov, eps, statistic):
    if statistic == "whiten":
        values, vectors = torch.linalg.eigh(cov)
        return vectors @ torch.diag_embed((values + eps).rsqrt()) @ vectors.mT
    variances = cov.diagonal(0, -2, -1)
    if statistic != "split":
        variances = variances + variances.flip(-1)
    return torch.diag_embed((variances + eps).rsqrt())


def as_matrices(weight, ndim):
    """`weight` has a matrix, a diagonal or a gain at each index of its first `ndim` axes."""
    if weight.ndim == ndim:
        weight = torch.stack([weight, weight], -1)
    return weight if weight.ndim == ndim + 2 else torch.diag_embed(weight)


def batch_norm(
    z,
    running_mean=None,
    running_cov=None,
    weight=None,
    bias=None,
    training=True,
    eps=1e-5,
    *,
    whiten=True,
    circular=False,
    channel_dim=1,
    negative_slope=None,
):
    device, z = z.device, z.cpu()
    mean, cov = map(_exact, moments(z, channel_dim) if training else (running_mean, running_cov))
    whitening = whitening_of(cov, eps, "circular" if circular else "whiten" if whiten else "split")
    y = whitening @ (_columns(z, channel_dim) - mean[:, :, None])
    if weight is not None:
        y = as_matrices(_exact(weight), 1) @ y
    if bias is not None:
        y = y + _exact(bias)[:, :, None]
    if isinstance(negative_slope, torch.Tensor):
        negative_slope = _exact(negative_slope).reshape(-1, 1, 1)
    if negative_slope is not None:
        y = torch.where(y > 0, y, negative_slope * y)
    shape = z.movedim(channel_dim, 0).shape
    return torch.complex(y[:, 0], y[:, 1]).reshape(shape).movedim(0, channel_dim).to(device)


def layer_output(layer, z):
    """What a native layer should give for the complex z in its present state."""
    activation = layer.activation
    slope = getattr(activation, "weight", getattr(activation, "negative_slope", 0.0))
    return batch_norm(
        z,
        layer.running_mean,
        layer.running_cov,
        layer.weight,
        layer.bias,
        (layer.training and not layer.use_global_stats) or layer.running_mean is None,
        layer.eps,
        whiten=layer.whiten,
        circular=layer.circular,
        channel_dim=layer.channel_dim,
        negative_slope=None if activation is None else slope,
    )


def inner(a, b):
    """The real inner product: a loss whose gradient with respect to a is b."""
    return (a * b.conj()).real.sum()


# Relative to the largest value. Each is a few dozen roundings of float64 or float32 arithmetic on
# well-conditioned data, or two of 16-bit storage.
TOLERANCE = {
    torch.float64: 1e-12,
    torch.float32: 4e-6,
    torch.float16: 2**-10,
    torch.bfloat16: 2**-7,
}


def assert_close(found, expected, dtype=torch.float32, slack=1):
    assert found.shape == expected.shape
    if expected.numel():
        expected = expected.detach().cpu()
        expected = expected.to(torch.promote_types(expected.dtype, torch.float64))
        error = (found.detach().cpu().to(expected.dtype) - expected).abs().max()
        # A small result may be what is left of terms near 1, and then has their rounding errors.
        # Even so, zero must not pass for a result that float32 can tell from it.
        size = expected.abs().max()
        limit = slack * TOLERANCE[dtype] * size.clamp_min(1)
        if size > 16 * TOLERANCE[torch.float32]:
            limit = min(limit, size / 2)
        assert error <= limit, f"an error of {error:.3g} exceeds {limit:.3g}"
