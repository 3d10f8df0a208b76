"""A float64 truth that survives the hard cases, and the error bounds of docs/maths.md."""

import numpy as np
import torch

U32, U64 = 2.0**-24, 2.0**-53
CONSTANT = 8.0


def _rows(t):
    """Complex (N, C, L) -> float64 (C, 2, N*L)."""
    n, c, length = t.shape
    r = torch.view_as_real(t.detach().cpu().resolve_conj()).permute(1, 3, 0, 2)
    return (
        r.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
        .numpy()
        .reshape(c, 2, n * length)
    )


def _unrows(a, shape):
    n, c, length = shape
    re, im = torch.from_numpy(a).reshape(c, 2, n, length).permute(1, 2, 0, 3)
    return torch.complex(re, im).contiguous()


def _moment(a, b, n):
    return np.array([[(a[i] * b[j]).sum() for j in (0, 1)] for i in (0, 1)]) / n


def _whiten(x, eps, dof):
    """One channel (2, n) -> mean, z, R, S, sigma_max, sigma_min.

    The covariance is recomputed in its own eigenbasis, where the determinant does not
    cancel: the error is U64*sqrt(kappa) and not U64*kappa.
    """
    xc = x - x[:, :1]
    shift = xc.mean(1, keepdims=True)
    xc -= shift
    xc -= xc.mean(1, keepdims=True)
    v = _moment(xc, xc, dof)
    angle = 0.5 * np.arctan(2 * v[0, 1] / (v[0, 0] - v[1, 1])) if v[0, 1] else 0.0
    q = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    xc = q.T @ xc
    (a, b), (_, d) = _moment(xc, xc, dof)
    s = np.sqrt(max(a * d - b * b, 0.0) + eps * (a + d) + eps * eps)
    a, d = a + eps, d + eps
    t = np.sqrt(a + d + 2 * s)
    r = np.array([[d + s, -b], [-b, a + s]]) / (s * t)
    root = np.array([[a + s, b], [b, d + s]]) / t
    big = np.sqrt((a + d) / 2 + np.hypot((a - d) / 2, b))
    return (x[:, :1] + shift)[:, 0], q @ r @ xc, q @ r @ q.T, q @ root @ q.T, big, s / big


def truth(x, weight, bias, eps, grad_output, ddof=0):
    """Batch-statistics reference: (y, dx, dweight, dbias) in complex128 / float64.

    y = weight @ (V + eps*I)^(-1/2) @ (x - mean) + bias on column vectors (re, im),
    with V divided by n - ddof. Complex gradients are dL/dre + i*dL/dim, as in PyTorch.
    """
    xs, gs = _rows(x), _rows(grad_output)
    w, b = (t.detach().cpu().double().numpy() for t in (weight, bias))
    channels, _, n = xs.shape
    dw, db = np.zeros((channels, 2, 2)), gs.sum(2)
    j = np.array([[0.0, 1.0], [-1.0, 0.0]])
    with np.errstate(all="ignore"):
        for c in range(channels if n else 0):
            _, z, r, s, _, _ = _whiten(xs[c], eps, n - ddof)
            dw[c] = _moment(gs[c], z, 1)
            h = w[c].T @ dw[c] / (n - ddof)
            k = h.T + (h[0, 1] - h[1, 0]) * j @ s / np.trace(s)
            xs[c] = w[c] @ z + b[c][:, None]
            gs[c] = r @ (w[c].T @ (gs[c] - db[c][:, None] / n) - k @ z)
    return _unrows(xs, x.shape), _unrows(gs, x.shape), torch.from_numpy(dw), torch.from_numpy(db)


def tolerance(x, eps, weight=None, bias=None, grad_output=None, storage=torch.float32):
    """Absolute bounds on the largest error of any real component, per channel.

    Returns a dict of float64 (C,) tensors: 'y', 'dx', 'dweight', 'dbias', and 'kappa', 'tau'
    for information. Omitted arguments mean weight = I, bias = 0, |grad_output| = 1, so pass
    the real ones. `storage` is the dtype in which y and dx are written.
    A channel with non-finite input gets NaN; one with tau > 1/4 gets inf
    (then demand only finite results).
    """
    xs = _rows(x)
    channels, _, n = xs.shape
    gs = None if grad_output is None else _rows(grad_output)
    info = torch.finfo(storage)
    u_store = 0.0 if storage == torch.float32 else info.eps / 2
    tiny = max(info.smallest_normal * info.eps, 2.0**-126)  # underflow or flush to zero
    out = {key: np.zeros(channels) for key in ("y", "dx", "dweight", "dbias", "kappa", "tau")}
    with np.errstate(all="ignore"):
        for c in range(channels if n else 0):
            mean, z, _, root, big, small = _whiten(xs[c], eps, n)
            w = (
                1.0
                if weight is None
                else np.linalg.norm(weight[c].detach().cpu().double().numpy(), 2)
            )
            b = 0.0 if bias is None else bias[c].detach().double().norm().item()
            g = np.ones(1) if gs is None else np.hypot(*gs[c])
            z = np.hypot(*z)
            g_rms, z_rms = np.sqrt((g * g).mean()), np.sqrt((z * z).mean())
            m = root @ root  # V + eps*I; kappa is its condition number at unit diagonal
            kappa = ((np.sqrt(m[0, 0] * m[1, 1]) + abs(m[0, 1])) / (big * small)) ** 2
            tau = U32 * np.sqrt(kappa) + U64 * kappa * (1 + z.max() ** 2)
            drift = U64 * np.hypot(*mean) / small
            dx_scale = w / small * (g.max() + g_rms * z.max())
            out["y"][c] = (
                CONSTANT * (w * (tau * z.max() + drift) + U32 * b)
                + u_store * (w * z.max() + b)
                + tiny
            )
            out["dx"][c] = (CONSTANT * (tau + drift) + u_store) * dx_scale + tiny * (1 + g.max())
            out["dweight"][c] = 2 * CONSTANT * n * g_rms * (tau * z_rms + drift) + 2.0**-126
            out["dbias"][c] = 2 * CONSTANT * n * g_rms * U32
            out["kappa"][c], out["tau"][c] = kappa, tau
            if tau > 0.25:
                out["y"][c] = out["dx"][c] = out["dweight"][c] = np.inf
    return {key: torch.from_numpy(value) for key, value in out.items()}


def assert_within_bounds(found, x, weight, bias, eps, grad_output, storage=torch.float32):
    """`found` is (y, dx, dweight, dbias) for complex (N, C, L) input under batch statistics."""
    expected = truth(x, weight, bias, eps, grad_output)
    bounds = tolerance(x, eps, weight, bias, grad_output, storage)
    healthy = x.isfinite().all(2).all(0)
    for name, ours, exact in zip(("y", "dx", "dweight", "dbias"), found, expected, strict=True):
        error = ours.detach().cpu().to(exact.dtype) - exact
        if error.is_complex():
            error = torch.view_as_real(error).transpose(0, 1)
        if error.numel() == 0:
            continue
        worst = error.abs().flatten(1).amax(1)[healthy]
        assert worst.isfinite().all(), f"{name} is not finite"
        assert (worst <= bounds[name][healthy]).all(), f"{name}: {worst / bounds[name][healthy]}"
