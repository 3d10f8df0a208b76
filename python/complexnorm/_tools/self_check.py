"""One training step on every device, compared with an eigendecomposition in float64."""

import torch
from torch import Tensor

from .._routes.functional import complex_batch_norm

_EPS = 1e-5
_TOLERANCE = 1e-4  # float32 rounding stays under 1e-5 on this well-conditioned input
_SHAPES = ((3, 5, 301), (301, 5, 1))  # one for each loop order


def _by_eigendecomposition(x: Tensor) -> Tensor:
    centred = x - x.mean((0, 2), keepdim=True)
    covariance = torch.einsum("ncli,nclj->cij", centred, centred) / (x.shape[0] * x.shape[2])
    values, vectors = torch.linalg.eigh(covariance)
    whitening = vectors * (values + _EPS).rsqrt()[:, None] @ vectors.mT
    return torch.einsum("cij,nclj->ncli", whitening, centred)


def _error(device: torch.device, shape: tuple[int, ...]) -> float:
    generator = torch.Generator().manual_seed(0)
    noise, gradient = torch.randn(2, *shape, 2, generator=generator)
    x = noise @ torch.tensor([[2.0, 1.0], [0.0, 0.5]]) + 3
    ours, exact = x.to(device, copy=True).requires_grad_(), x.double().requires_grad_()
    y = complex_batch_norm(ours, None, None, training=True, eps=_EPS, layout="last")
    y_exact = _by_eigendecomposition(exact)
    (dx,) = torch.autograd.grad(y, ours, gradient.to(device))
    (dx_exact,) = torch.autograd.grad(y_exact, exact, gradient.double())
    errors = torch.stack([y.detach().cpu() - y_exact.detach(), dx.cpu() - dx_exact])
    return errors.abs().max().item()


def _devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    return [torch.device("cpu"), *(torch.device(f"{accelerator}:{i}") for i in range(count))]


def _problem(device: torch.device) -> str | None:
    try:
        errors = [_error(device, shape) for shape in _SHAPES]
    except Exception as error:  # reported, so that the other devices still get their turn
        return f"{type(error).__name__}: {error}"
    if all(error <= _TOLERANCE for error in errors):
        return None
    return f"errors of {errors} exceed {_TOLERANCE}"


def run() -> bool:
    """Print a line for each device, and return whether all of them passed."""
    passed = True
    for device in _devices():
        problem = _problem(device)
        print(f"self-check on {device}: {f'FAILED, {problem}' if problem else 'ok'}")
        passed &= problem is None
    return passed
