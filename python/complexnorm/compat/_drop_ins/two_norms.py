"""The drop-in for layers that are made of two real norms, one for each part."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.nn import GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d, LayerNorm

from ..._core.call import SPLIT, Call, Form, Kind, Spec, State, count_samples
from ..._core.checks import check_can_freeze
from ..._core.input import Input, as_input, check_input, check_parts
from ..._core.packing import Tensors
from ..._core.torch_private import RealBatchNorm, call_is_only_forward, under_onnx_export
from ..._layers.activation import call_activation
from ..._reference.forms import join_parts, split_parts
from ..._routes import inplace
from .children import CHILD_CLASSES, is_as_in_torch
from .layers import DropIn
from .libraries import Library
from .library_norm import LibraryNorm, Options, Path
from .styles import Style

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
