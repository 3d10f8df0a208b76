"""Finds the module that a norm's output goes to, and shows by probes that it is a leaky ReLU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.call import Settings, channels_of
from .._core.containers import map_tensors, tensors_in
from .._core.packing import Tensors
from .._layers.fused_activation import unchanged
from .._layers.fusion import Slope, configuration_of, learned_slopes
from .._reference.forms import along_channels, join_parts, split_parts
from .example import on_spare_state
from .recognition import Refusal
from .watching import Output, Visit

_NOT_AN_ACTIVATION = "does not act as ReLU, LeakyReLU or PReLU on each part"


def sole_reader(outputs: Sequence[Output]) -> nn.Module:
    """The innermost module within which all reads of the outputs lie."""
    if not outputs:
        raise Refusal("the example does not run it on the kernels")
    if any(output.is_kept for output in outputs):
        raise Refusal("its output is returned or stored")
    reads = [[visit.module for visit in read] for output in outputs for read in output.reads]
    if not any(reads):
        raise Refusal("its output does not go straight into a module")
    common = [module for module in reads[0] if all(module in read for read in reads)]
    if not common:
        raise Refusal("its output is also used elsewhere")
    return common[-1]


def slope_of(reader: nn.Module, outputs: Sequence[Output]) -> Slope:
    """A Refusal completes a sentence on the reader."""
    if configuration_of(reader) is None:
        raise Refusal("has hooks, or a replaced forward")
    names = tuple(name for name, _ in reader.named_parameters())
    if len(names) > 2 or list(reader.buffers()):
        raise Refusal(_NOT_AN_ACTIVATION)
    for output in outputs:
        _visits(reader, output)
    slopes = set()
    # One probe for each shape in each mode.
    for output in {(o.training, o.tensors[0].shape): o for o in outputs}.values():
        with on_spare_state(reader, output.training), torch.no_grad():
            try:
                slopes.add(_probe(reader, names, output))
            except Refusal:
                raise
            except Exception:
                raise Refusal(_NOT_AN_ACTIVATION) from None
    if len(slopes) > 1:
        raise Refusal(_NOT_AN_ACTIVATION)
    return slopes.pop()


def _visits(reader: nn.Module, output: Output) -> list[Visit]:
    """One with all parts, or one with each."""
    found = {v: None for read in output.reads for v in read if v.module is reader}
    visits = sorted(found, key=lambda visit: str(visit.parts))
    parts = [part for visit in visits for part in visit.parts]
    if None in parts:
        raise Refusal("takes other tensors as well")
    if parts != list(range(len(output.tensors))):
        raise Refusal("does not take each part once, and in order")
    return visits


def _probe(reader: nn.Module, names: tuple[str, ...], output: Output) -> Slope:
    # In float64 a constant slope can be read off exactly.
    real = reader.get_parameter(names[0]).dtype if names else torch.float64
    for index, learned in enumerate(reader.parameters()):
        # Of both signs and above 1 too, which shows a clamp or an absolute value.
        values = torch.linspace(-0.5 - index, 1.5, learned.numel(), device=learned.device)
        learned.copy_(values.view_as(learned))
    # Magnitudes from 1e-3 to 1e3, which shows a cap, a threshold or a rounded corner.
    x = _filled(output, real, lambda x: torch.randn_like(x) * 10 ** (6 * torch.rand_like(x) - 3))
    found = _call(reader, output, x)
    candidates: list[Slope] = [names, names[::-1]]
    if not names:
        minus_ones = _filled(output, real, lambda x: -torch.ones_like(x))
        candidates = [0.0 - float(_call(reader, output, minus_ones)[0].flatten()[0].real)]
    # 1e-6 leaves room for a module that works in float32.
    rtol, atol = max(1e-6, 2 * torch.finfo(real).eps), torch.finfo(real).tiny
    for slope in candidates:
        expected = _activated(x, output.settings, reader, slope)
        if all(torch.allclose(a, b, rtol, atol) for a, b in zip(expected, found, strict=True)):
            return slope
    raise Refusal(_NOT_AN_ACTIVATION)


def _filled(output: Output, real: torch.dtype, value: Callable[[Tensor], Tensor]) -> Tensors:
    tensors = []
    for like in output.tensors:
        dtype = real.to_complex() if like.is_complex() else real
        tensor = torch.empty_like(like, dtype=dtype, device=output.device)
        scalars = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        scalars.copy_(value(scalars))
        tensors.append(tensor)
    return tuple(tensors)


def _activated(x: Tensors, settings: Settings, reader: nn.Module, slope: Slope) -> Tensors:
    """What a fused norm would make of `x`."""
    re, im = split_parts(x, settings)
    factors: Sequence[Tensor | float]
    if isinstance(slope, tuple):
        channels = channels_of(x, settings)
        slopes = learned_slopes(reader, slope, channels)
        if any(len(each) not in (1, channels) for each in slopes):
            raise Refusal("has neither one slope nor one for each channel")
        factors = [along_channels(each, re, settings) for each in slopes]
    else:
        factors = [slope]
    pair = re.where(re > 0, re * factors[0]), im.where(im > 0, im * factors[-1])
    return join_parts(pair, x, settings)


def _call(reader: nn.Module, output: Output, tensors: Sequence[Tensor]) -> list[Tensor]:
    """As the model called it, but on `tensors`. The results come back in their shapes."""
    results, remaining = [tensor.clone() for tensor in tensors], iter(tensors)
    views = iter(results)

    def as_passed(tensor: Tensor, like: Tensor) -> Tensor:
        return tensor.as_strided(like.shape, like.stride())

    for visit in _visits(reader, output):
        arguments = map_tensors(
            visit.arguments, lambda like: as_passed(next(remaining).clone(), like)
        )
        result = reader(*arguments)
        if _structure(result) != _structure(unchanged(arguments)):
            raise Refusal("does not return its result in the form that it takes")
        for like, tensor in zip(tensors_in(arguments), tensors_in(result), strict=True):
            as_passed(next(views), like).copy_(tensor)
    return results


def _structure(value: Any) -> tuple[object, ...]:
    length = len(value) if isinstance(value, (tuple, list)) else None
    return type(value), length, [(x.shape, x.dtype) for x in tensors_in(value)]
