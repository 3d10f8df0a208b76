"""The drop-in for layers that are made of two real norms, one for each part."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d, LayerNorm

from ..._core.call import (
    COMPLEX_OR_PAIR,
    SPLIT,
    Call,
    Form,
    Kind,
    Spec,
    State,
    count_samples,
    present,
)
from ..._core.checks import check_can_freeze
from ..._core.collectives import GroupHandle
from ..._core.forms import Input, as_input, check_input, check_parts, join_parts, split_parts
from ..._core.packing import Tensors
from ..._core.torch_private import (
    RealBatchNorm,
    call_is_only_forward,
    constant_when_compiled,
    under_onnx_export,
)
from ..._dispatch import inplace
from ..._dispatch.normalize import normalize
from ..._layers.activation import call_activation
from ..._layers.base import widen_statistics
from ..._layers.running import batch_norm_spec, refuse_opacus
from .formats import PER_PART, Style
from .layers import DropIn
from .libraries import Library
from .library_norm import LibraryNorm, Options, Path


class AnyRankBatchNorm(RealBatchNorm):
    """What a real SyncBatchNorm of unknown origin reverts to."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"expected at least 2D input (got {input.ndim}D input)")


class ChildBatchNorm(AnyRankBatchNorm):
    """torch's batch norm, for recipes that select layers by class. Usually its parent computes.

    When it is called, it keeps what its parent promises and torch's layer lacks: any number of axes
    from 2, state and input of different dtypes, and statistics over a process group on any device.
    """

    _sync: GroupHandle | None = None

    def register_forward_hook(self, hook: Callable[..., Any], **options: Any) -> Any:
        refuse_opacus(hook)
        return super().register_forward_hook(hook, **options)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        updates = self.training and self.track_running_stats
        if updates:
            widen_statistics(self)
        if self.training and self._sync and self._sync.group_to_sync_with():
            return self._synchronised(input)
        if type(self).forward is _CHILD_FORWARD and not is_as_in_torch(type(self)):
            return super().forward(input)

        share = self.momentum or 0.0
        if updates and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            share = 1 / float(self.num_batches_tracked) if self.momentum is None else share
        stored = (
            (self.running_mean, self.running_var) if updates or not self.training else (None, None)
        )
        state = (*stored, self.weight, self.bias)
        dtype = torch.promote_types(input.dtype, torch.float32)
        for tensor in state:
            dtype = dtype if tensor is None else torch.promote_types(dtype, tensor.dtype)
        mean, var, weight, bias = (t if t is None else t.to(dtype) for t in state)
        from_batch = self.training or (mean is None and var is None)
        # torch takes 16-bit input with float32 state, but no other mixture.
        x = input if dtype == torch.float32 else input.to(dtype)
        output = F.batch_norm(x, mean, var, weight, bias, from_batch, share, self.eps)
        for buffer, moved in zip(stored, (mean, var), strict=True):
            if updates and buffer is not None and moved is not None and moved is not buffer:
                buffer.copy_(moved)
        return output.to(input.dtype)

    def _synchronised(self, input: Tensor) -> Tensor:
        """Compute the real part of a split layer whose imaginary part is thrown away."""
        stored = self.weight, self.bias, self.running_mean, self.running_var
        weight, bias, mean, var = [() if t is None else (t, t.detach().clone()) for t in stored]
        state = State(weight, bias, mean, var, present(self.num_batches_tracked))
        spec = batch_norm_spec(
            self,
            state,
            SPLIT,
            frozen=False,
            inplace=False,
            sync=self._sync,
            packings=PER_PART.packings,
        )
        return normalize((input, input.detach()), Form(COMPLEX_OR_PAIR, 1), spec, state)[0]


class ChildBatchNorm1d(ChildBatchNorm, nn.BatchNorm1d):
    pass


class ChildBatchNorm2d(ChildBatchNorm, nn.BatchNorm2d):
    pass


class ChildBatchNorm3d(ChildBatchNorm, nn.BatchNorm3d):
    pass


CHILD_CLASSES = (ChildBatchNorm, ChildBatchNorm1d, ChildBatchNorm2d, ChildBatchNorm3d)
_CHILD_FORWARD = ChildBatchNorm.forward
# For each kind of child: the class of torch whose forward it has, and the function that it calls.
_SOURCES: dict[type, tuple[Any, str]] = {
    **{kind: (kind.__bases__[-1], "batch_norm") for kind in CHILD_CLASSES},
    **{
        kind: (kind, "instance_norm")
        for kind in (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
    },
    nn.GroupNorm: (nn.GroupNorm, "group_norm"),
    nn.LayerNorm: (nn.LayerNorm, "layer_norm"),
}


def is_as_in_torch(kind: type) -> bool:
    """Tell whether nobody has patched what such a child runs. A patch may copy `__module__`."""
    if issubclass(kind, ChildBatchNorm) and kind.forward is not _CHILD_FORWARD:
        return False
    source, name = _SOURCES.get(kind, (RealBatchNorm, "batch_norm"))
    return _are_from_torch(source.forward, getattr(F, name))


@constant_when_compiled
def _are_from_torch(forward: Any, function: Any) -> bool:
    home = getattr(forward, "__globals__", {}).get("__name__", "")
    return home.startswith("torch.nn.") and getattr(function, "__globals__", None) is F.__dict__


_BATCHED_NDIM = {InstanceNorm1d: 3, InstanceNorm2d: 4, InstanceNorm3d: 5}
_KINDS: dict[type[nn.Module], Kind] = {
    RealBatchNorm: "batch",
    LayerNorm: "layer",
    GroupNorm: "group",
    **dict.fromkeys(_BATCHED_NDIM, "instance"),
}


def kind_of_real(norm: object) -> Kind | None:
    for real, kind in _KINDS.items():
        if isinstance(norm, real):
            return kind
    return None


def split_norm(
    library: Library, kind: Kind, style: Style, parts: tuple[Path, ...], first: Any
) -> LibraryNorm:
    """Describe a layer by the first of its two real norms, which are of this kind."""
    if kind == "layer":
        shape = tuple(first.normalized_shape)
    else:
        shape = (first.num_channels if kind == "group" else first.num_features,)
    groups = first.num_groups if kind == "group" else None
    return LibraryNorm(library, kind, style, library.state.names, shape, 1, groups, parts)


def _of_both_children(name: str) -> Any:
    """Make a setting that is read from the first child, and written to both."""

    def get(layer: "SplitDropIn") -> Any:
        return getattr(layer._norm.owners(layer)[0], name, None)

    def set_(layer: "SplitDropIn", value: Any) -> None:
        for child in layer._norm.owners(layer):
            setattr(child, name, value)

    return property(get, set_)


class SplitDropIn(DropIn):
    """Its children, two real norms, own the state, the settings and the mode, as in the originals.

    One kernel computes for both while they are unaltered and agree. Otherwise they are called.
    """

    _paths: tuple[Path, ...]  # to the children, the real part's first

    eps = _of_both_children("eps")
    momentum = _of_both_children("momentum")
    affine = _of_both_children("affine")
    track_running_stats = _of_both_children("track_running_stats")

    def _real_norms(self) -> list[Any]:
        return [module for module in self.modules() if kind_of_real(module)]

    def reset_running_stats(self) -> None:
        for norm in self._real_norms():
            norm.reset_running_stats()

    def reset_parameters(self) -> None:
        for norm in self._real_norms():
            norm.reset_parameters()

    def _describe(self) -> LibraryNorm:
        return replace(super()._describe(), parts=self._paths)

    def _normalize(self, input: Input) -> Input:
        norm, options = self._norm, self._options()
        re, im = owners = norm.owners(self)
        if not _can_be_joined(re, im):
            return self._call_children(input, options)
        if type(re) in CHILD_CLASSES:
            return norm.normalize(
                owners, options._replace(sync=re._sync) if re._sync else options, input
            )
        norm = split_norm(norm.library, _KINDS[type(re)], norm.style, norm.parts, re)
        if _is_usual(input, norm, re):
            return norm.normalize(owners, options, input)
        return self._call_children(input, options)

    def _call_children(self, input: Input, options: Options) -> Input:
        (re, im), layout = self._norm.owners(self), self._norm.style.layout
        if isinstance(input, tuple) and options == Options():  # they may be a query and its keys
            return re(input[0]), im(input[1])
        if self._norm.kind == "batch":
            parts, form = check_input(input, Form(layout, 1, self.num_features))  # type: ignore[arg-type]
        else:
            parts, layout, ndim = check_parts(input, layout)
            form = Form(layout, self.dim % ndim)
            if options.activation is not None and ndim < _BATCHED_NDIM.get(type(re), 0):
                raise ValueError(f"with an activation, input needs a batch axis, got {ndim}D input")
        frozen = self._real_norms() if options.use_global_stats else []
        check_can_freeze(all(norm.running_mean is not None for norm in frozen))
        paused = [norm for norm in frozen if norm.training]
        call = Call(parts, form, Spec(self.eps, SPLIT, inplace=options.inplace), State())
        x_re, x_im = split_parts(source := inplace.out_of_place(call).input, form)
        for norm in paused:
            norm.training = False
        try:
            output: Tensors = join_parts((re(x_re), im(x_im)), source, form)
        finally:
            for norm in paused:
                norm.training = True
        if options.activation is not None:
            output = call_activation(options.activation, as_input(output), form)
        return as_input(inplace.deliver(call, output))


def _can_be_joined(re: Any, im: Any) -> bool:
    """Tell whether one kernel can stand in for calling both children."""
    settings = _settings_of(re)
    if settings is None or settings != _settings_of(im) or not is_as_in_torch(type(re)):
        return False
    is_exported = not re.training and under_onnx_export()  # ONNX has an operator for each norm
    return (
        call_is_only_forward(re) and call_is_only_forward(im) and not is_exported and re is not im
    )


def _settings_of(norm: Any) -> tuple[Any, ...] | None:
    kind = type(norm)
    own: Any
    if kind in CHILD_CLASSES:
        own = norm.training, norm.momentum, norm.track_running_stats, norm._sync
    elif kind is LayerNorm:
        own = norm.normalized_shape
    elif kind is GroupNorm:
        own = norm.num_channels, norm.num_groups
    elif kind in _BATCHED_NDIM and norm._buffers.get("running_mean") is None:
        own = norm.num_features
    else:
        return None
    get = norm._parameters.get  # a parametrised one has another class
    absent = get("weight") is None, get("bias") is None, norm._buffers.get("running_mean") is None
    return kind, norm.eps, own, absent


def _is_usual(input: Any, norm: LibraryNorm, child: Any) -> bool:
    """Tell whether a kernel takes the input as a real group, instance or layer norm would."""
    if isinstance(input, tuple) and isinstance(input[0], Tensor) and isinstance(input[1], Tensor):  # noqa: SIM102
        if input[0].shape != input[1].shape or input[0].dtype != input[1].dtype:
            return False
    if child.eps == 0:
        return False
    if norm.kind == "layer":
        return True
    parts, layout, ndim = check_parts(input, norm.style.layout)
    if ndim != _BATCHED_NDIM.get(type(child), max(ndim, 2)):
        return False
    return count_samples(parts, layout) > parts[0].shape[0] * (norm.groups or norm.shape[0])
