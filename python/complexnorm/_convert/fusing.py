"""Fuses norms with the activations after them, and keeps what the example shows to be right."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from .._core.call import ROWS
from .._core.containers import tensors_in
from .._core.torch_private import call_is_only_forward
from .._layers.fusable import FusableNorm
from .._layers.fused_activation import set_fused
from .._layers.fusion import (
    Fusion,
    Path,
    Slope,
    WeakModule,
    configuration_of,
    learned_slopes,
    unfuse,
)
from .._routes.invertibility import InvertibilityTests
from .activations import slope_of, sole_reader
from .example import Example, on_spare_state, run_example
from .recognition import Refusal
from .watching import Output, watch

Fusions = dict[FusableNorm, Fusion]


def fuse(model: nn.Module, example: Example) -> dict[nn.Module, str]:
    """Returns what was done with each norm. If the example raises, the model stays as it was."""
    norms = [module for module in model.modules() if isinstance(module, FusableNorm)]
    before = {norm: norm._fusion for norm in norms if norm._fusion is not None}
    try:
        _install(model, {})
        outputs, paths, tests = watch(model, example), _paths(model), InvertibilityTests()
        planned: Fusions = {}
        notes: dict[nn.Module, str] = {}
        for norm in norms:
            try:
                planned[norm] = _plan(model, norm, outputs[norm], paths, tests)
            except Refusal as refusal:
                notes[norm] = f"not fused, because {refusal}"
        dtypes = {output.tensors[0].dtype for norm in planned for output in outputs[norm]}
        proven = _proven(model, example, planned, dtypes) if planned else {}
    except BaseException:
        _install(model, before)
        raise
    _install(model, proven)
    for norm in planned:
        if (fusion := proven.get(norm)) is None:
            notes[norm] = "not fused, because the example's results changed or it raised"
        else:
            activation = sole_reader(outputs[norm])
            kept = "output" if fusion.tests else "input"
            title = _title(activation, paths[activation][0])
            notes[norm] = f"fused with {title}; backward keeps its {kept}"
    return notes


def _plan(
    model: nn.Module,
    norm: FusableNorm,
    outputs: Sequence[Output],
    paths: Mapping[nn.Module, list[Path]],
    tests: InvertibilityTests,
) -> Fusion:
    if norm.activation is not None:
        raise Refusal("it has an activation of its own")
    if not all(map(call_is_only_forward, norm.modules())):
        raise Refusal("it has hooks, or a replaced forward")
    if any(output.settings.pooling == ROWS for output in outputs):
        raise Refusal("the kernels of layer and RMS norm have no activation")
    activation = sole_reader(outputs)
    try:
        slope = slope_of(activation, outputs)
    except Refusal as refusal:
        title = _title(activation, paths[activation][0])
        raise Refusal(f"its output goes into {title}, which {refusal}") from None
    inplace = outputs[0].settings.inplace
    if inplace and slope == 0:
        raise Refusal("ReLU cannot work in place")
    if inplace and _has_two_slopes(norm, activation, slope):
        raise Refusal("a slope for each part cannot work in place")
    # A shared activation may have a place in every block.
    norm_path, activation_path = max(
        itertools.product(paths[norm], paths[activation]), key=lambda pair: _shared_length(*pair)
    )
    shared = _shared_length(norm_path, activation_path)
    for path in (norm_path, activation_path):
        for end in range(shared + 1, len(path)):
            if not call_is_only_forward(model.get_submodule(name := ".".join(path[:end]))):
                raise Refusal(f"its output passes through {name}, which has hooks")
    return Fusion(
        ancestor=WeakModule(model.get_submodule(".".join(norm_path[:shared]))),
        norm_path=norm_path[shared:],
        activation_path=activation_path[shared:],
        configuration=configuration_of(activation),
        slope=slope,
        channel_dim=outputs[0].settings.channel_dim,
        tests=tests if isinstance(slope, tuple) or slope > 0 else None,
    )


def _has_two_slopes(norm: FusableNorm, activation: nn.Module | None, slope: Slope) -> bool:
    if activation is None or not isinstance(slope, tuple):
        return False
    return len(learned_slopes(activation, slope, norm._channels())) == 2


def _paths(model: nn.Module) -> dict[nn.Module, list[Path]]:
    paths: dict[nn.Module, list[Path]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        paths.setdefault(module, []).append(tuple(name.split(".")) if name else ())
    return paths


def _shared_length(a: Path, b: Path) -> int:
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))))


def _title(module: nn.Module, path: Path) -> str:
    return f"{'.'.join(path)} ({type(module).__name__})"


def _install(model: nn.Module, fusions: Mapping[FusableNorm, Fusion]) -> None:
    unfuse(model)
    for norm, fusion in fusions.items():
        if (activation := fusion.find_activation()) is not None:
            norm._fusion = fusion
            set_fused(activation, True)


def _proven(
    model: nn.Module, example: Example, planned: Fusions, dtypes: set[torch.dtype]
) -> Fusions:
    """All at once if they pass, and otherwise one by one."""
    expected = list(_results(model, example))
    # Recovering samples from the output may cost a few hundred roundings of float32, or a few of
    # 16-bit data. An activation that is applied twice or not at all costs far more.
    tolerance = max(1e-3, *(8 * torch.finfo(dtype).eps for dtype in dtypes))

    def passes(fusions: Fusions) -> bool:
        _install(model, fusions)
        try:
            found = list(_results(model, example))
            return all(_agree(*groups, tolerance) for groups in zip(expected, found, strict=True))
        except Exception:
            return False

    if passes(planned):
        return planned
    proven: Fusions = {}
    for norm, fusion in planned.items():
        # A model that writes to the activation's result, say, can still be fused.
        attempts = [fusion, replace(fusion, tests=None)]
        if _has_two_slopes(norm, fusion.find_activation(), fusion.slope):
            attempts.pop()  # they are fused only to keep the output
        for attempt in attempts:
            if passes({**proven, norm: attempt}):
                proven[norm] = attempt
                break
    return proven


def _results(model: nn.Module, example: Example) -> Iterator[list[Tensor]]:
    """Groups of like scale: in each mode, each output and then all gradients."""
    for training in (True, False):
        with on_spare_state(model, training):
            outputs = [y for y in tensors_in(run_example(model, example)) if _is_inexact(y)]
            results = [[y.detach().clone()] for y in outputs]
            # Not autograd.grad, which reentrant checkpoints refuse.
            if outputs := [y for y in outputs if y.requires_grad]:
                torch.autograd.backward(outputs, list(map(torch.randn_like, outputs)))
            results.append([p.grad.to_dense() for p in model.parameters() if p.grad is not None])
            if not any(results):
                raise ValueError("example must give the model's output, but it gave no tensor")
        yield from results


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _agree(expected: Sequence[Tensor], found: Sequence[Tensor], tolerance: float) -> bool:
    """A gradient that is all rounding, as of a bias before a norm, is measured by the others."""

    def size(tensor: Tensor) -> float:
        return float(tensor.abs().float().nan_to_num(0, 0).norm())

    floor = 0.01 * max(map(size, expected), default=0)
    return all(
        torch.equal(a.isfinite(), b.isfinite()) and size(a - b) <= tolerance * max(size(a), floor)
        for a, b in zip(expected, found, strict=True)
    )
