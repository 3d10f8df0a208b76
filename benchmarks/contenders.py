"""Our layer and its rivals, each with the input form that suits it best."""

import copy
import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import complexnorm as cn

from .cases import Case, pack, unpack
from .plain import Pair, PlainComplexBatchNorm, PlainPerSampleNorm, PlainRmsNorm
from .timing import Step

Results = tuple[tuple[Tensor, ...], tuple[Tensor, ...]]  # outputs and input gradients


@dataclass(frozen=True)
class Contender:
    layer: nn.Module
    form: str
    gain: float = 1.0  # its initial weight, as a multiple of the identity
    whitens: bool = True  # otherwise it is the real layer
    dim: int = 1  # of the halves

    def step(self, x: Pair, g: Pair) -> Callable[[], Results]:
        """One training step: forward, then backward with all gradients, into fresh tensors."""
        self.layer.to(x[0].device)
        inputs, grads = (
            [t.requires_grad_() for t in pack(x, self.form, self.dim)],
            pack(g, self.form, self.dim),
        )
        argument = tuple(inputs) if self.form == "pair" else inputs[0]
        wanted = (*inputs, *self.layer.parameters())

        def run() -> Results:
            y = self.layer(argument)
            outputs = y if isinstance(y, tuple) else (y,)
            return outputs, torch.autograd.grad(outputs, wanted, grads)[: len(inputs)]

        return run

    def evaluation(self, x: Pair, compiled: bool = False) -> Callable[[], tuple[Tensor, ...]]:
        """A forward under no_grad, by a copy whose running statistics are those of x."""
        layer, inputs = copy.deepcopy(self.layer).to(x[0].device), pack(x, self.form, self.dim)
        argument = inputs if self.form == "pair" else inputs[0]
        for module in layer.modules():
            if hasattr(module, "momentum"):
                module.momentum = 1.0  # type: ignore[assignment]

        @torch.no_grad()
        def run() -> tuple[Tensor, ...]:
            y = layer(argument)
            return y if isinstance(y, tuple) else (y,)

        run()
        layer.eval()
        if compiled:
            layer = torch.compile(layer, fullgraph=True)  # type: ignore[assignment]
        return run


def chained(make: Callable[[], Contender], length: int) -> Contender:
    first, *rest = (make() for _ in range(length))
    layers = [first.layer, *(contender.layer for contender in rest)]
    return replace(first, layer=nn.Sequential(*layers)) if rest else first


class OnHalves(nn.Module):
    """Fits a rival into a network of real convolutions."""

    def __init__(self, contender: Contender) -> None:
        super().__init__()
        self.layer, self.form = contender.layer, contender.form

    def forward(self, x: Tensor) -> Tensor:
        re, im = x.chunk(2, 1)
        if self.form == "pair":
            return torch.cat(self.layer((re, im)), 1)
        y = self.layer(torch.complex(re, im))
        return torch.cat((y.real, y.imag), 1)


class Judge:
    """Checks each contender against float64 before it is timed."""

    def __init__(self, case: Case, x: Pair, g: Pair) -> None:
        self.x, self.g, self.dim = x, g, case.dim
        # Room for float32 sums, for 16-bit storage, and for dividing by n - 1, as eval does.
        self.tolerance = 1e-3 + 2 * torch.finfo(case.dtype).eps + case.channels / x[0].numel()
        exact_x, exact_g = (x[0].double(), x[1].double()), (g[0].double(), g[1].double())
        self.expected = {}
        for contender in (plain(case), real(case)):
            contender.layer.double()
            results = contender.step(exact_x, exact_g)()
            self.expected[contender.whitens] = [unpack(tensors, case.dim) for tensors in results]

    def checked_step(self, contender: Contender) -> Step:
        step = contender.step(self.x, self.g)
        self._check(contender, step())
        return step

    def check_evaluation(self, contender: Contender) -> None:
        self._check(contender, [contender.evaluation(self.x)()])

    def _check(self, contender: Contender, results: Sequence[tuple[Tensor, ...]]) -> None:
        for found, expected in zip(results, self.expected[contender.whitens], strict=False):
            error = (
                unpack(found, self.dim) / contender.gain - expected
            ).abs().max() / expected.abs().max()
            if not error <= self.tolerance:
                raise ArithmeticError(f"{type(contender.layer).__name__} is off by {error:.2g}")


def ours(case: Case, **options: Any) -> Contender:
    kind = {
        "batch": cn.ComplexBatchNorm,
        "group": partial(cn.ComplexGroupNorm, case.groups),
        "layer": cn.ComplexLayerNorm,
        "rms": cn.ComplexRMSNorm,
    }[case.norm]
    layer = kind(case.channels, layout="halves", **options)  # type: ignore[operator]
    return Contender(layer, case.form, 1 if case.norm == "rms" else math.sqrt(0.5), dim=case.dim)


def real(case: Case) -> Contender:
    features = 2 * case.channels
    layer: nn.Module
    if case.norm == "batch":
        layer = (nn.BatchNorm2d if len(case.shape) == 4 else nn.BatchNorm1d)(features)
    elif case.norm != "group":
        layer = (nn.LayerNorm if case.norm == "layer" else nn.RMSNorm)(features, eps=1e-5)
    elif case.groups == case.channels:
        instance_norm = nn.InstanceNorm2d if len(case.shape) == 4 else nn.InstanceNorm1d
        layer = instance_norm(features, affine=True)
    else:
        layer = nn.GroupNorm(2 * case.groups, features)
    return Contender(layer, "halves", whitens=False, dim=case.dim)


def plain(case: Case) -> Contender:
    if case.norm == "batch":
        return Contender(PlainComplexBatchNorm(case.channels), "pair")
    if case.norm == "rms":
        return Contender(PlainRmsNorm(case.channels), "pair")
    groups = case.groups if case.norm == "group" else None
    return Contender(PlainPerSampleNorm(case.channels, groups, len(case.shape)), "pair")


def compiled(case: Case) -> Contender:
    contender = plain(case)
    contender.layer.compile(fullgraph=True, dynamic=False)
    return contender


def floor(x: Pair, g: Pair, repeats: int = 1) -> Step:
    """A yardstick of plain traffic: torch moves five tensor sizes, two of them fresh."""
    (halves,), (gradient,) = pack(x, "halves"), pack(g, "halves")
    return lambda: [(halves * 2, halves + gradient) for _ in range(repeats)]


class _CplxAsPair(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer, self.cplx = layer, importlib.import_module("cplxmodule").Cplx

    def forward(self, parts: Pair) -> Pair:
        y = self.layer(self.cplx(*parts))
        return y.real, y.imag


# Module, class without its 1d or 2d, and initial gain.
LIBRARIES = {
    "complexPyTorch": ("complexPyTorch.complexLayers", "ComplexBatchNorm", math.sqrt(2)),
    "torchcvnn": ("torchcvnn.nn", "BatchNorm", math.sqrt(0.5)),
    "cplxmodule": ("cplxmodule.nn", "CplxBatchNorm", 1.0),
    "complextorch": ("complextorch.nn", "BatchNorm", math.sqrt(0.5)),
}


def library(name: str, channels: int, rank: int) -> Contender:
    module, stem, gain = LIBRARIES[name]
    layer = getattr(importlib.import_module(module), stem + ("2d" if rank == 4 else "1d"))(channels)
    if name == "cplxmodule":
        return Contender(_CplxAsPair(layer), "pair", gain)
    return Contender(layer, "complex", gain)


def other_libraries(case: Case) -> dict[str, Callable[[], Contender]]:
    """Those that have a layer for this case."""
    if case.form != "complex":
        return {}
    if case.norm == "batch":  # with one channel, complextorch's raises
        names = [name for name in LIBRARIES if name != "complextorch" or case.channels > 1]
        return {name: partial(library, name, case.channels, len(case.shape)) for name in names}
    if case.channels_last:  # its group norm raises
        return {}
    layers = importlib.import_module("complextorch.nn")
    kind = {
        "group": partial(layers.GroupNorm, case.groups),
        "layer": layers.LayerNorm,
        "rms": layers.RMSNorm,
    }[case.norm]
    return {"complextorch": lambda: Contender(kind(case.channels), "complex", math.sqrt(0.5))}
