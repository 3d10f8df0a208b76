"""Finds by experiment which native layer comes nearest to a foreign norm."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.containers import tensors_in
from .._libraries.table import Kind
from .._routes.functional import (
    complex_batch_norm,
    complex_group_norm,
    complex_layer_norm,
    complex_rms_norm,
)
from .inputs import Arguments, Inputs
from .proof import isolation
from .trials import copy_of, noise_like

_NATIVE: dict[Kind, str] = {
    "batch": "ComplexBatchNorm",
    "group": "ComplexGroupNorm",
    "instance": "ComplexInstanceNorm",
    "layer": "ComplexLayerNorm",
    "rms": "ComplexRMSNorm",
}
_STATISTICS: tuple[dict[str, bool], ...] = ({}, {"whiten": False}, {"circular": True})
_SAME = 1e-3  # the share of the output that a weight and a bias may leave unexplained


class Probe(NamedTuple):
    """A module as a function of one complex tensor, whatever form it takes its input in."""

    module: nn.Module
    arguments: Arguments
    like: Tensor

    @staticmethod
    def of(module: nn.Module, inputs: Inputs) -> "Probe | None":
        for arguments in inputs.calls.values():
            with contextlib.suppress(Exception), isolation(tensors_in(arguments)):
                probe = Probe(module, arguments, _as_complex(tensors_in(arguments)))
                probe.run(noise_like(probe.like))
                return probe
        return None

    def run(self, z: Tensor) -> Tensor:
        tensors = tensors_in(self.arguments)
        parts = [z] if tensors[0].is_complex() else [torch.view_as_real(z)]
        given = iter([z.real, z.imag] if _is_pair(tensors) else parts)
        args, kwargs = self.arguments.map(lambda x: next(given, x).to(x.dtype, copy=True))
        with torch.no_grad():
            output = copy_of(self.module).train()(*args, **kwargs)
        return _as_complex(tensors_in(output)).reshape(z.shape)


def _is_pair(tensors: list[Tensor]) -> bool:
    return (
        len(tensors) == 2 and not tensors[0].is_complex() and tensors[0].shape == tensors[1].shape
    )


def _as_complex(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_complex():
        return tensors[0].to(torch.complex64)
    re, im = tensors if _is_pair(tensors) else tensors[0].unbind(-1)
    return torch.complex(re.float(), im.float())


def looks_normalised(probe: Probe) -> bool:
    """Tell whether the output ignores the input's scale, and each value depends on the others."""
    with contextlib.suppress(Exception), isolation([probe.like]):
        z = noise_like(probe.like, 100)
        is_kept = (torch.rand(z.shape) < 0.5).to(z.device)
        y, scaled, mixed = map(probe.run, (z, 10 * z, torch.where(is_kept, z, 3 * z)))
        return bool((scaled - y).norm() < 0.01 * y.norm() < (mixed - y)[is_kept].norm())
    return False


def by_kind(kind: Kind, verdict: str, **options: object) -> str:
    settings = ", ".join(f"{name}={value}" for name, value in options.items())
    return f"Nearest: {_NATIVE[kind]}{settings and f'({settings})'}, {verdict}"


def by_experiment(probe: Probe) -> str | None:
    """Name the native layer whose output, given the best weight and bias, comes nearest."""
    with contextlib.suppress(Exception), isolation([probe.like]):
        given = getattr(probe.module, "eps", None)
        eps = given if isinstance(given, float) and given > 0 else 1e-5
        batches = _batches(probe.like)
        outputs = list(map(probe.run, batches))
        natives = list(_natives(probe, eps))
        errors = [_misfit(native, batches, outputs) for native in natives]
        native, error = min(zip(natives, errors, strict=True), key=lambda pair: max(pair[1], _SAME))
        if not error <= _SAME:
            return by_kind(native.kind, "which computes another function", **native.options)
        faint = [z * eps**0.5 for z in batches]
        agrees = _misfit(native, batches + faint, outputs + list(map(probe.run, faint))) <= _SAME
        verdict = "which computes the same function in training, up to its weight and bias"
        return by_kind(
            native.kind, verdict + ("" if agrees else " and its use of eps"), **native.options
        )
    return None


class _Native(NamedTuple):
    kind: Kind
    options: dict[str, object]
    channel_dim: int
    function: Callable[[Tensor], Tensor]


def _natives(probe: Probe, eps: float) -> Iterator[_Native]:
    shape = probe.like.shape
    counts = [n for name, n in vars(probe.module).items() if "group" in name and type(n) is int]
    yield _Native("rms", {}, -1, partial(complex_rms_norm, normalized_shape=shape[-1], eps=eps))
    for statistic in _STATISTICS:
        settings: dict[str, Any] = {"eps": eps, **statistic}
        layer = partial(complex_layer_norm, normalized_shape=shape[-1], **settings)
        yield _Native("layer", {**statistic}, -1, layer)
        for dim in (1, -1) if len(shape) > 2 else (1,):
            options: dict[str, object] = {**statistic, **({} if dim == 1 else {"channel_dim": dim})}
            at = {**settings, "channel_dim": dim}
            yield _Native(
                "batch",
                options,
                dim,
                partial(
                    complex_batch_norm, running_mean=None, running_cov=None, training=True, **at
                ),
            )
            for groups in sorted({1, shape[dim], *counts}):
                group = partial(complex_group_norm, num_groups=groups, **at)
                if groups == shape[dim]:
                    yield _Native("instance", options, dim, group)
                else:
                    yield _Native("group", {"num_groups": groups, **options}, dim, group)


def _batches(like: Tensor) -> list[Tensor]:
    """Their statistics differ from batch to batch and along every axis, which tells norms apart."""
    batches = []
    for k in range(4):
        z = noise_like(like)
        z = torch.complex(z.real, (1 + k) * z.imag + (k - 2) * z.real)
        for axis, size in enumerate(z.shape):
            gains = 0.5 + torch.rand(size, *[1] * (z.ndim - 1 - axis))
            z = z * gains.to(z.device)
        batches.append(z)
    return batches


def _misfit(native: _Native, batches: list[Tensor], outputs: list[Tensor]) -> float:
    """Return the share of the outputs that the best 2x2 weights and biases leave unexplained."""

    def by_channel(tensors: Iterable[Tensor]) -> Tensor:
        rows = [
            z.movedim(native.channel_dim, 0).reshape(z.shape[native.channel_dim], -1)
            for z in tensors
        ]
        return torch.view_as_real(torch.cat(rows, 1)).double().cpu()

    try:
        ours, theirs = by_channel(map(native.function, batches)), by_channel(outputs)
    except ValueError:  # it does not take this shape
        return math.inf
    ours, theirs = ours - ours.mean(1, keepdim=True), theirs - theirs.mean(1, keepdim=True)
    fitted = ours @ torch.linalg.lstsq(ours, theirs, driver="gelsd").solution
    return float((fitted - theirs).norm() / theirs.norm())
