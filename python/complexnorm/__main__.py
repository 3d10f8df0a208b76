"""Say what was built and check it on every device, or build what is missing."""

import argparse
import sys

import torch
from torch import Tensor

from ._backends import loader
from ._build import settings
from ._build.toolchain import BuildError, NoToolkitError
from .ops import complex_batch_norm

_EPS = 1e-5
_TOLERANCE = 1e-4  # float32 rounding stays under 1e-5 on this well-conditioned input
_SHAPES = ((3, 5, 301), (301, 5, 1))  # one for each loop order


def _by_eigendecomposition(x: Tensor) -> Tensor:
    """Whiten in another way than the kernels do, as the truth for the self-check."""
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


def self_check() -> bool:
    """Print a line for each device, and return whether all of them passed."""
    passed = True
    for device in _devices():
        problem = _problem(device)
        print(f"self-check on {device}: {f'FAILED, {problem}' if problem else 'ok'}")
        passed &= problem is None
    return passed


def _check() -> bool:
    if torch.cuda.is_available():
        loader.binary("cuda")  # under JIT, so that the report shows what the check will run
    for key, value in loader.build_info().items():
        print(f"{key}: {value}")
    fast_path = loader.binary(loader.TORCH.fast_path)
    print("fast path:", fast_path and ("installed" if loader.is_installed(fast_path) else "jit"))
    return self_check()


def _build() -> bool:
    if settings.without_kernels() and not settings.reference_only():
        raise BuildError(loader.NOT_ON_WINDOWS)
    for title, name in (("cpu", "cpu"), ("fast path", loader.TORCH.fast_path), ("cuda", "cuda")):
        try:
            module = loader.build(name)
        except NoToolkitError as error:
            # Many machines have a CUDA build of torch and no use for it.
            if settings.cuda_required() or torch.cuda.is_available():
                raise
            print(f"{title}: not built. {error}")
        else:
            print(f"{title}: {module.__file__ if module else 'not needed'}")
    return True


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m complexnorm", description=__doc__)
    parser.add_argument(
        "command", nargs="?", choices=["build"], help="build missing binaries into the JIT cache"
    )
    command = _build if parser.parse_args().command else _check
    try:
        return 0 if command() else 1
    except (BuildError, ImportError, ValueError) as error:
        print(error, file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(_main())
