"""Rounds of work over rotating buffers, and the checks of their results."""

import math
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn

from .. import contenders
from ..cases import Case, pack
from ..plain import Pair
from .plan import COPY, FUSED, REAL

SIZES_MOVED = 8  # by our four passes, in units of the input's size
_CACHES_READ = 4  # a round's inputs are this many times the size of L2
_MOST_STEPS = 128  # in a round. Only the tiny case would need more, and it is marked in the table.
_CHECKED_BYTES = 2**27  # at a time, since the float64 layer needs some thirty times as much


class Workload(Protocol):
    steps: int  # in a round, each on buffers of its own
    input_bytes: int  # of a whole round
    implementation: str

    def run(self) -> list[Tensor]:
        """One round. It keeps every result, so that the outputs' addresses rotate too."""

    def check(self, results: list[Tensor]) -> None:
        """Raise ArithmeticError unless these are the right results of a round."""


def make(contender: str, case: Case, device: torch.device) -> Workload:
    return _Copy(case, device) if contender == COPY else _Training(contender, case, device)


def cache_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 2**15  # makes a rehearsal's small cases rotate
    return int(torch.cuda.get_device_properties(device).L2_cache_size)


def _steps_for(input_bytes: int, device: torch.device) -> int:
    return min(_MOST_STEPS, math.ceil(_CACHES_READ * cache_bytes(device) / input_bytes))


class _Copy:
    """Reads and writes as many bytes in all as our passes do."""

    implementation = "copy_"

    def __init__(self, case: Case, device: torch.device) -> None:
        nbytes = SIZES_MOVED // 2 * case.nbytes
        self.steps = _steps_for(nbytes, device)
        self.input_bytes = self.steps * nbytes
        self.sources = [torch.randn(nbytes // 4, device=device) for _ in range(self.steps)]

    def run(self) -> list[Tensor]:
        return [torch.empty_like(source).copy_(source) for source in self.sources]

    def check(self, results: list[Tensor]) -> None:
        if not torch.equal(results[-1], self.sources[-1]):
            raise ArithmeticError("the copy differs from its source")


class _Training:
    """Every forward, then every backward, as in a network: backward finds nothing left in L2."""

    def __init__(self, name: str, case: Case, device: torch.device) -> None:
        self.case, self.slope = case, 0.25 if name == FUSED else None
        options = {} if self.slope is None else {"activation": nn.PReLU(init=self.slope)}
        self.contender = contenders.real(case) if name == REAL else contenders.ours(case, **options)
        self.contender.layer.to(device, torch.promote_types(case.dtype, torch.float32))
        self.steps = _steps_for(2 * case.nbytes, device)
        self.input_bytes = self.steps * 2 * case.nbytes
        self.implementation = ""
        form, x, g = self.contender.form, case.sample(device), case.sample(device)
        self.inputs = [
            tuple(t.requires_grad_() for t in pack(x, form, case.dim)) for _ in range(self.steps)
        ]
        self.grads = [pack(g, form, case.dim) for _ in range(self.steps)]

    def run(self) -> list[Tensor]:
        layer = self.contender.layer
        parameters = tuple(layer.parameters())
        outputs = [layer(x) if len(x) == 2 else (layer(x[0]),) for x in self.inputs]
        # This tells cuDNN's batch norm from torch's own, which serves the inputs that cuDNN cannot.
        self.implementation = outputs[0][0].grad_fn.name()
        results: list[Tensor] = []
        for x, y, g in zip(self.inputs, outputs, self.grads, strict=True):
            dx = torch.autograd.grad(y, (*x, *parameters), g)[: len(x)]
            # An autograd graph that outlived its round would tie the next round to its stream.
            results += [*(part.detach() for part in y), *dx]
        return results

    def check(self, results: list[Tensor]) -> None:
        """Compares the last step with float64, a few channels or entries of the batch at a time."""
        case, count = self.case, len(self.inputs[-1])
        last = self.inputs[-1], self.grads[-1], results[-2 * count : -count], results[-count:]
        x, g, y, dx = (_parts(tuple(tensors), case.dim) for tensors in last)
        tolerance = 2e-3 + 2 * torch.finfo(case.dtype).eps
        axis = 1 if case.norm == "batch" else 0
        width = max(1, case.shape[axis] * _CHECKED_BYTES // case.nbytes)
        for first in range(0, case.shape[axis], width):
            piece = (*[slice(None)] * axis, slice(first, first + width))
            exact = self._exact(_exactly(x, piece), _exactly(g, piece))
            for name, found, expected in zip(("y", "dx"), (y, dx), exact, strict=True):
                # The norm, since rounding may put single values on the other side of the PReLU.
                difference = torch.stack(_exactly(found, piece)) / self.contender.gain - expected
                error = float(difference.norm() / expected.norm())
                if not error <= tolerance:
                    raise ArithmeticError(f"{name} is off by {error:.2g}")

    def _exact(self, x: Pair, g: Pair) -> tuple[Tensor, Tensor]:
        """The output and the input's gradient at a gain of 1, each with its parts stacked."""
        leaf = torch.stack(x).requires_grad_()
        if self.contender.whitens:
            plain = contenders.plain(replace(self.case, shape=tuple(x[0].shape))).layer
            y = torch.stack(plain.to(leaf.device, leaf.dtype)(leaf.unbind()))
        elif self.case.norm != "batch":
            real, dim = contenders.real(self.case).layer.to(leaf.device, leaf.dtype), self.case.dim
            y = torch.stack(real(torch.cat(leaf.unbind(), dim)).chunk(2, dim))
        else:
            axes = [1, *range(3, leaf.ndim)]
            variance, mean = torch.var_mean(leaf, axes, correction=0, keepdim=True)
            y = (leaf - mean) * (variance + 1e-5).rsqrt()
        if self.slope is not None:
            y = nn.functional.leaky_relu(y, self.slope)
        return y.detach(), torch.autograd.grad(y, leaf, torch.stack(g))[0]


def _parts(tensors: tuple[Tensor, ...], dim: int) -> Pair:
    """Views of the real and imaginary parts of any form."""
    first = tensors[0].detach()
    if first.is_complex():
        return first.real, first.imag
    re, im = (first, tensors[1].detach()) if len(tensors) == 2 else first.chunk(2, dim)
    return re, im


def _exactly(parts: Pair, piece: tuple[slice, ...]) -> Pair:
    return parts[0][piece].double(), parts[1][piece].double()
