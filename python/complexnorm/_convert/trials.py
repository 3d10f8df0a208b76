"""The inputs and the states on which a rule is compared with a module, and the copies that run."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.containers import tensors_in
from .._rules.outline import attributes_of
from .._rules.ruled import set_rule
from .inputs import Arguments

_SCALES = (1e-9, 1e-6, 1e-3, 1e3, 1e6)  # for eps, and for clamps
_LONG = 300  # more than the usual chunk, window or ghost batch


class Trial(NamedTuple):
    title: str
    arguments: Arguments
    spread: float = 0.5  # of the changes to the parameters


def trials_for(example: Arguments, fits: Callable[[Arguments], bool]) -> Iterator[Trial]:
    """`fits` tells which sizes may be used. A trial that comes twice gets opposite changes."""
    small = resized(example, fits, lambda axis: 7 + axis)
    yield from [Trial("another size", small.map(noise_like))] * 2
    yield from [Trial("much larger parameters", small.map(partial(noise_like, scale=10)), 10)] * 2
    yield Trial("the example", example)
    tiny = resized(small, fits, lambda axis: 1 + axis)
    yield Trial("a small size", tiny.map(noise_like))
    yield Trial("axes of one", resized(small, fits, lambda axis: 1 if axis else 2).map(noise_like))
    for long in range(_most_axes(example)):
        sized = resized(tiny, fits, lambda axis: _LONG if axis == long else 2)  # noqa: B023
        yield Trial("a long axis", sized.map(noise_like))
    for scale in _SCALES:
        yield Trial(f"values near {scale:g}", small.map(partial(noise_like, scale=scale)))
    yield Trial("zeros", small.map(partial(noise_like, scale=0)))
    yield Trial("some zeros", small.map(partial(_noise_with, 0)))


def with_nan(example: Arguments) -> Arguments:
    return example.map(partial(_noise_with, math.nan))


def _noise_with(value: float, x: Tensor) -> Tensor:
    is_hit = (torch.rand(x.shape) < 0.5).to(x.device)
    return noise_like(x).masked_fill(is_hit, value) if is_float(x) else x


def _most_axes(arguments: Arguments) -> int:
    return max((x.ndim for x in tensors_in(arguments)), default=0)


def resized(
    arguments: Arguments, fits: Callable[[Arguments], bool], size_of: Callable[[int], int]
) -> Arguments:
    """Give each axis another size, where that fits."""
    for axis in range(_most_axes(arguments)):
        old = next(x.shape[axis] for x in tensors_in(arguments) if x.ndim > axis)

        def resize(x: Tensor, axis: int = axis, old: int = old) -> Tensor:
            if x.ndim <= axis or x.shape[axis] != old or old == 0:
                return x
            return x.index_select(axis, torch.arange(size_of(axis), device=x.device) % old)

        if fits(candidate := arguments.map(resize)):
            arguments = candidate
    return arguments


@torch.no_grad()
def perturbed(module: nn.Module, seed: int, spread: float) -> nn.Module:
    """Change all of its tensors but for tables of indices. The sign of `spread` gives the way."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in dict.fromkeys(tensors_in(list(map(attributes_of, module.modules())))):
        if not is_float(tensor):
            if tensor.numel() == 1 and spread < 0:  # a flag or a counter
                tensor.copy_(~tensor if tensor.dtype == torch.bool else tensor + 10 ** (seed % 7))
        elif isinstance(tensor, nn.Parameter) or not tensor.any():
            noise = torch.randn(tensor.shape, dtype=tensor.dtype, generator=generator)
            tensor += spread * noise.to(tensor.device)
        else:  # it may be a covariance, which has to stay one
            tensor *= 1.3 if spread > 0 else 0.7
    return module


def copy_of(module: nn.Module, is_wide: bool = False) -> nn.Module:
    """Copy it without hooks, graphs or a rule, and with gradients for all parameters."""
    copies: dict[int, Any] = {}
    for member in module.modules():
        for name, value in {**vars(member), **attributes_of(member)}.items():
            if isinstance(value, Tensor):
                data = (widened(value) if is_wide else value).detach().clone()
                is_learned = isinstance(value, nn.Parameter)
                copies[id(value)] = nn.Parameter(data, is_float(data)) if is_learned else data
            elif name.endswith("_hooks") and isinstance(value, dict):
                copies[id(value)] = type(value)()
    duplicate = copy.deepcopy(module, copies)
    set_rule(duplicate, None)
    return duplicate


def is_float(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float64)) if is_float(x) else x


def noise_like(x: Tensor, scale: float = 1) -> Tensor:
    """Draw correlated parts with a mean. A mask or an index stays as it is."""
    if not is_float(x):
        return x
    u, v = torch.randn(2, *x.shape, dtype=torch.float64)
    noise = torch.complex(u + 0.5, 0.5 * u + v - 0.25) if x.is_complex() else u + 0.5
    return torch.empty_like(x).copy_(scale * noise)
