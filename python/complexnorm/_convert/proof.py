"""Shows on small probes that a drop-in computes what an original does. Only copies are run."""

import contextlib
import copy
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._core.torch_private import without_autocast
from .._drop_ins.base import BaseDropIn
from .._drop_ins.styles import HALVES_ALONG, STACKED_ALONG
from .._drop_ins.two_norms import TwoNormsDropIn
from .._layers.base import statistics_dtype
from .._layers.tracking import TrackingNorm
from .._libraries.table import LIBRARIES
from .._tools.sync import revert_sync_batchnorm
from .recognition import Refusal

_Module = TypeVar("_Module", bound=nn.Module)
Observations = dict[str, Tensor]

# Of the largest value. Originals round to about 3e-6 of it on these probes, and the least that
# tells two conventions apart is 1 / (2 * 135), from n / (n - 1) on the largest probe.
_TOLERANCE = 3e-4
_STACKED = {**STACKED_ALONG, "last": -1}


class Mismatch(Refusal):
    """Both layers ran, and their results differ."""


class CannotRun(Refusal):
    """The original raised."""


class Trial(NamedTuple):
    eps: float
    momentum: float | None
    spread: float  # of the input
    gain: float  # of the parameters
    batches_seen: int


class CplxStandIn(NamedTuple):
    """Passes for cplxmodule's Cplx."""

    real: Tensor
    imag: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.real.shape

    def dim(self) -> int:
        return self.real.dim()


def first_proven(original: nn.Module, candidates: Iterable[BaseDropIn]) -> BaseDropIn:
    """The first candidate that matches; otherwise raise the most telling refusal."""
    refusals = []
    for candidate in candidates:
        try:
            with isolation():
                _prove(original, candidate)
        except Refusal as refusal:
            library = LIBRARIES[candidate._library]
            unusual = (
                candidate._form != library.call_style,
                " ".join(candidate._arguments) != library.arguments,
            )
            refusals.append((not isinstance(refusal, Mismatch), unusual, str(refusal)))
        else:
            return candidate
    raise Refusal(min(refusals)[-1])


@contextlib.contextmanager
def isolation(tensors: Iterable[Tensor] = ()) -> Iterator[None]:
    """Keeps the caller's modes from the probe, and the probe's side effects from the caller."""
    with (
        torch.random.fork_rng(devices={t.device for t in tensors if t.is_cuda}),
        torch.inference_mode(False),
        torch.enable_grad(),
        without_autocast(),
        torch.device("cpu"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def _prove(original: nn.Module, candidate: BaseDropIn) -> None:
    """The original must run with some number of axes, and match with every number that it takes."""
    trials = [
        Trial(0.3, 0.6, 1, 1, 0),  # conventions, and settings that are changed later
        Trial(candidate.eps, getattr(candidate, "momentum", None), math.sqrt(candidate.eps), 1, 2),
        Trial(0.3, 0.6, 100, 100, 10**6),  # clamps and warm-ups
    ]
    ndims, errors = _ndims(original, candidate), []
    for ndim in ndims:
        try:
            _compare(original, candidate, ndim, trials[0])
        except CannotRun as error:
            errors.append(str(error))
            continue
        if isinstance(candidate, TwoNormsDropIn):
            _check_parts_are_stacked(original, candidate, ndim)
        for trial in trials[1:]:
            _compare(original, candidate, ndim, trial)
    if len(errors) == len(ndims):
        raise CannotRun(errors[0])


def _check_parts_are_stacked(original: nn.Module, candidate: BaseDropIn, ndim: int) -> None:
    """Norms that take any number of axes cannot tell a stack of two from halves of length one."""
    axis = _STACKED.get(candidate._form)
    if axis is None:
        return
    x = torch.stack([torch.randn(_shape(candidate, ndim))] * 4, axis)
    try:
        takes_halves = _blank_copy(original).float()(x).shape == x.shape
    except Exception:
        return
    if takes_halves:
        raise Refusal(f"it takes its parts as the halves of axis {axis}, which no drop-in does")


def _ndims(original: nn.Module, candidate: BaseDropIn) -> tuple[int, ...]:
    """A layer norm's row counts as one axis."""
    kind = candidate._kind()
    if kind in ("layer", "rms"):
        # With two axes, parts that are stacked along the third would pass for the layout "last".
        return (3, 4) if candidate._modules else (3, 2, 4)
    # A layer that is named for one number of axes may compute nonsense with others.
    suffix = re.search(r"([123])d$", type(original).__name__.lower())
    ndims = {"1": (2, 3), "2": (4,), "3": (5,)}[suffix[1]] if suffix else (4, 2, 3, 5)
    # With two axes these have so few values in a set that the original gives mostly rounding.
    has_tiny_sets = kind == "group" or (kind == "instance" and not candidate.center)
    return tuple(ndim for ndim in ndims if ndim > 2 or not has_tiny_sets)


def _compare(original: nn.Module, candidate: BaseDropIn, ndim: int, trial: Trial) -> None:
    ours = _blank_copy(candidate)
    _fill(ours, trial)
    tensors = _tensors(ours)
    dtype = torch.float32 if tensors else torch.get_default_dtype()
    for tensor in tensors.values():
        dtype = torch.promote_types(dtype, tensor.dtype)
    batches = [_sample(ours, ndim, dtype) * trial.spread for _ in range(4)]
    try:
        theirs = _blank_copy(original)
        for name, tensor in _tensors(theirs).items():
            tensor.detach().copy_(tensors[name].detach())
        for owner in [m for m in theirs.modules() if not m._modules]:
            vars(owner).update(eps=trial.eps, variance_epsilon=trial.eps, momentum=trial.momentum)
        expected = _observe(theirs, ours, batches)
    except Exception as error:
        raise CannotRun(f"it fails on a probe: {type(error).__name__}: {error}") from None
    try:
        found = _observe(ours, ours, batches)
    except (TypeError, ValueError) as error:
        raise Refusal(f"its drop-in fails on a probe: {error}") from None

    for label, value in expected.items():
        if label not in found or not _agree(value, found[label]):
            raise Mismatch(f"its {label} differs from that of {ours._library} on a probe")


def _agree(expected: Tensor, found: Tensor) -> bool:
    allowed = 0 if expected.dtype == torch.int64 else _TOLERANCE * expected.abs().max()
    return expected.shape == found.shape and bool((expected - found).abs().max() <= allowed)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(module.named_buffers(remove_duplicate=False))}


def _blank_copy(module: _Module) -> _Module:
    """An unsynchronised copy whose state is zeros, on the CPU and in at least float32.

    No stored tensor is read, so they may be on any device, or hold on to a graph.
    """
    copies: dict[int, Any] = {}
    for tensor in _tensors(module).values():
        dtype = statistics_dtype(tensor.dtype) if tensor.is_floating_point() else tensor.dtype
        blank = torch.zeros(tensor.shape, dtype=dtype)
        copies[id(tensor)] = nn.Parameter(blank) if isinstance(tensor, nn.Parameter) else blank
    for member in module.modules():
        for value in vars(member).values():
            if isinstance(value, Tensor):
                copies.setdefault(id(value), value.detach().to("cpu", copy=True))
            elif dist.is_available() and isinstance(value, dist.ProcessGroup):
                copies[id(value)] = None
    duplicate = copy.deepcopy(module, copies)
    revert_sync_batchnorm(duplicate)
    return duplicate


def _fill(layer: BaseDropIn, trial: Trial) -> None:
    c, layer.eps = layer._channels(), trial.eps
    if isinstance(layer, TrackingNorm):
        layer.momentum = trial.momentum
    factor = torch.eye(2) + 0.3 * torch.rand(c, 2, 2)
    layer._assign("weight", trial.gain * torch.randn(c, 2, 2))
    layer._assign("bias", trial.gain * torch.randn(c, 2))
    layer._assign("mean", trial.spread * torch.randn(c, 2))
    layer._assign("cov", trial.spread**2 * factor @ factor.mT)
    layer._assign("counter", trial.batches_seen)


def _shape(like: BaseDropIn, ndim: int) -> tuple[int, ...]:
    """No axis is as long as one that has parameters, which could hide a mix-up."""
    channels, kind = like._channels(), like._kind()
    if kind in ("layer", "rms"):
        row = like._state_owners()[0].normalized_shape
        return (*[size for size in range(3, 20, 2) if size not in row][: ndim - 1], *row)
    if kind == "batch":
        sizes = [13] if ndim == 2 else [5] + [2 if channels > 2 else 3] * (ndim - 2)
    else:  # each entry of the batch must have enough values for a well-conditioned covariance
        sizes = [3, *{2: [], 3: [17], 4: [4, 5], 5: [3, 3, 3]}[ndim]]
    sizes = [size + 2 * (size == channels) for size in sizes]
    sizes.insert(like.dim % ndim, channels)
    return tuple(sizes)


def _sample(like: BaseDropIn, ndim: int, dtype: torch.dtype) -> Tensor:
    """Correlated parts with a mean."""
    u, v = torch.randn(2, *_shape(like, ndim), dtype=statistics_dtype(dtype))
    return torch.complex(u + 0.5, 0.5 * u + v - 0.25)


def _observe(layer: nn.Module, like: BaseDropIn, batches: list[Tensor]) -> Observations:
    """Everything that a training step and an eval step give or change."""
    seen = {}
    parameters = dict(layer.named_parameters())
    for mode, (batch, direction) in {"training": batches[:2], "eval": batches[2:]}.items():
        layer.train(mode == "training")
        z = batch.clone().requires_grad_()
        output = _call(layer, like, z)
        seen[f"output in {mode}"] = output.detach()
        if output.shape != z.shape:
            raise ValueError(f"it turns the shape {tuple(z.shape)} into {tuple(output.shape)}")
        loss = (output * direction).real.sum()
        wanted = [z, *parameters.values()]
        grad_input, *gradients = torch.autograd.grad(loss, wanted, materialize_grads=True)
        seen[f"gradient of the input in {mode}"] = grad_input
        for role, value in _by_role(like, zip(parameters, gradients, strict=True)):
            seen[f"gradient of the {role} in {mode}"] = value
        for member in layer.modules():  # some originals leave this step's graph on their buffers
            for name, buffer in list(member.named_buffers(recurse=False)):
                setattr(member, name, buffer.detach())
        for role, value in _by_role(like, layer.named_buffers()):
            seen[f"running {role} in {mode}"] = value
    return seen


def _by_role(like: BaseDropIn, named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Joins the entries of a matrix, as one entry alone may be too near zero to measure against."""
    tensors = dict(named)
    for role, names in like._names():
        keys = sorted(key for key in tensors if key.rpartition(".")[2] in names)
        if keys:
            yield role, torch.cat([tensors[key].flatten() for key in keys])


def _call(layer: nn.Module, like: BaseDropIn, z: Tensor) -> Tensor:
    """Pass z in the form that `like` takes, and bring the result back."""
    re, im = z.real.clone(), z.imag.clone()
    own_axis = like.dim if like.complex_axis is None else like.complex_axis
    if like._form == "pair":
        output = torch.complex(*layer(re, im))
    elif (axis := _STACKED.get(like._form)) is not None:
        output = torch.complex(*layer(torch.stack((re, im), axis)).unbind(axis))
    elif (axis := {**HALVES_ALONG, "halves": own_axis}.get(like._form)) is not None:
        output = torch.complex(*layer(torch.cat((re, im), axis)).chunk(2, axis))
    elif like._form in ("list", "tuple"):
        if type(result := layer([re, im])).__name__ != like._form:
            raise TypeError(f"it does not return a {like._form}")
        output = torch.complex(*result)
    elif like._form == "complex":
        output = layer(z)
        if not (isinstance(output, Tensor) and output.is_complex()):
            raise TypeError("it does not return a complex tensor")
    else:
        result = layer(CplxStandIn(re, im))
        output = torch.complex(result.real, result.imag)
    return output
