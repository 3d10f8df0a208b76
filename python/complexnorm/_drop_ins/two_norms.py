"""The drop-ins for layers that are made of two real norms, one for each part."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .._core.call import GROUP, ROWS, SPLIT, Call, Form, Spec, State, channels_of, count_samples
from .._core.checks import check_can_freeze, check_eps, check_layout
from .._core.collectives import GroupHandle
from .._core.input import Input, as_input, check_input, check_parts
from .._core.packing import Tensors
from .._core.torch_private import RealBatchNorm, call_is_only_forward, under_onnx_export
from .._layers.activation import call_activation
from .._layers.base import widen_statistics
from .._layers.tracking import batch_norm_spec
from .._libraries.state_formats import PER_PART
from .._libraries.table import Kind
from .._reference.forms import join_parts, split_parts
from .._routes import inplace
from .base import BaseDropIn
from .children import CHILD_CLASSES, set_sync
from .layer import DropIn

_BATCHED_NDIM = {nn.InstanceNorm1d: 3, nn.InstanceNorm2d: 4, nn.InstanceNorm3d: 5}
KINDS: dict[type[nn.Module], Kind] = {
    nn.LayerNorm: "layer",
    nn.GroupNorm: "group",
    **dict.fromkeys(_BATCHED_NDIM, "instance"),
}
_PARAMETERS, _BUFFERS = ("weight", "bias"), ("running_mean", "running_var", "num_batches_tracked")


def settings_of(child: Any) -> tuple[Any, ...] | None:
    """Return what the children must agree on, or None if no kernel can stand in for this one."""
    if isinstance(child, RealBatchNorm):
        return child.training, child.eps, child.momentum, child.track_running_stats
    kind = KINDS.get(type(child))
    if kind == "layer":
        return type(child), child.eps, child.normalized_shape
    if kind == "group":
        return type(child), child.eps, child.num_channels, child.num_groups
    if kind is None or child.track_running_stats or child._buffers.get("running_mean") is not None:
        return None
    return type(child), child.eps, child.num_features


def _joint_state(re: Any, im: Any, buffers: tuple[str, ...] = ()) -> State | None:
    """Pair the children's tensors, if one kernel can stand in for calling both."""
    settings = settings_of(re)
    if not (settings and settings == settings_of(im)):
        return None
    if not (call_is_only_forward(re) and call_is_only_forward(im)):
        return None
    if not re.training and under_onnx_export():  # which has an operator for each real norm
        return None
    of_re, of_im, state = {**re._parameters, **re._buffers}, {**im._parameters, **im._buffers}, []
    for name in _PARAMETERS + buffers:
        try:
            a, b = of_re[name], of_im[name]
        except KeyError:  # as in a replica of DataParallel. getattr is ten times slower.
            a, b = getattr(re, name), getattr(im, name)
        if (a is None) != (b is None):
            return None
        state.append(() if a is None else (a, b))
    return State(*state)


def _of_both_children(name: str) -> Any:
    """Make a setting that is read from the first child, and written to both."""

    def get(layer: BaseDropIn) -> Any:
        return getattr(layer._state_owners()[0], name, None)

    def set_(layer: BaseDropIn, value: Any) -> None:
        for child in layer._state_owners():
            setattr(child, name, value)

    return property(get, set_)


class WithChildren(BaseDropIn):
    """Its children, two real norms, own the state, the settings and the mode, as in the originals.

    One kernel computes for both while they are unaltered and agree. Otherwise they are called.
    """

    _parts: tuple[str, ...]  # the children's names, the real part's first
    _holder: str | None = None  # the name of a list that holds them, if the layer does not itself

    eps = _of_both_children("eps")

    def _state_owners(self) -> Sequence[Any]:
        holder: Any = self if self._holder is None else self._modules[self._holder]
        modules, (re, im) = holder._modules, self._parts
        return modules[re], modules[im]

    def _call_children(self, parts: Tensors, form: Form) -> Tensors:
        (re, im), (x_re, x_im) = self._state_owners(), split_parts(parts, form)
        output = join_parts((re(x_re), im(x_im)), parts, form)
        activation = self.activation
        return output if activation is None else call_activation(activation, as_input(output), form)


class SplitDropIn(WithChildren, DropIn):
    """Its children are batch norms."""

    momentum = _of_both_children("momentum")
    affine = _of_both_children("affine")
    track_running_stats = _of_both_children("track_running_stats")

    def _real_norms(self) -> list[RealBatchNorm]:
        return [module for module in self.modules() if isinstance(module, RealBatchNorm)]

    def reset_running_stats(self) -> None:
        for norm in self._real_norms():
            norm.reset_running_stats()

    def reset_parameters(self) -> None:
        for norm in self._real_norms():
            norm.reset_parameters()

    def _set_sync(self, handle: GroupHandle | None) -> None:
        for child in self._state_owners():
            set_sync(child, handle)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if handle := vars(self).pop("_sync", None):  # where the first release kept it
            self._set_sync(handle)

    def _normalize(self, input: Input, layout: str | None) -> Any:
        form = Form(check_layout(layout), self.dim, self.num_features)
        (re, im), frozen = self._state_owners(), self.use_global_stats
        if type(re) in CHILD_CLASSES and type(im) in CHILD_CLASSES and re._sync is im._sync:
            if re.training and not frozen:
                widen_statistics(re)
                widen_statistics(im)
            if (state := _joint_state(re, im, _BUFFERS)) is not None:
                spec = batch_norm_spec(re, state, SPLIT, frozen, self.inplace, PER_PART.packings)
                return self._run(input, form, spec, state)

        norms = self._real_norms() if frozen else []
        check_can_freeze(all(norm.running_mean is not None for norm in norms))
        call = Call(*check_input(input, form), Spec(self.eps, SPLIT, inplace=self.inplace), State())
        source, paused = inplace.out_of_place(call), [norm for norm in norms if norm.training]
        for norm in paused:
            norm.training = False
        try:
            return as_input(inplace.deliver(call, self._call_children(source.input, call.form)))
        finally:
            for norm in paused:
                norm.training = True


class TwoNormsDropIn(WithChildren):
    """Its children are torch's group, instance or layer norms, which get any unusual input too."""

    def _kind(self) -> Kind:
        return KINDS[type(self._state_owners()[0])]

    def _shape(self) -> tuple[int, ...]:
        """Return the shape of a child's parameters."""
        child = self._state_owners()[0]
        if isinstance(child, nn.LayerNorm):
            return child.normalized_shape
        return (child.num_channels if isinstance(child, nn.GroupNorm) else child.num_features,)

    def _channels(self) -> int:
        return math.prod(self._shape())

    def reset_parameters(self) -> None:
        for child in self._state_owners():
            child.reset_parameters()

    def _normalize(self, input: Input, layout: str | None) -> Any:
        (re, im), code, packings = self._state_owners(), check_layout(layout), PER_PART.packings
        # The two arguments may be no parts at all, but a query and its keys, say.
        if isinstance(input, tuple) and _are_unlike(input) and self.activation is None:
            return re(input[0]), im(input[1])
        state = _joint_state(re, im) if type(re) in KINDS and re.eps > 0 else None
        if state is not None and type(re) is nn.LayerNorm:
            form = Form(code, -1, row=re.normalized_shape, keeps_strides=True)
            spec = Spec(check_eps(re.eps), SPLIT, ROWS, packings=packings)
            return self._run(input, form, spec, state)

        parts, code, ndim = check_parts(input, code)
        form = Form(code, self.dim % ndim)
        if state is not None and ndim == _BATCHED_NDIM.get(type(re), max(ndim, 2)):
            channels = self._channels()
            groups = re.num_groups if type(re) is nn.GroupNorm else channels
            has_sets = count_samples(parts, code) > parts[0].shape[0] * groups
            if has_sets and channels_of(parts, form) == channels:
                spec = Spec(check_eps(re.eps), SPLIT, GROUP, channels // groups, packings=packings)
                return self._run(input, form, spec, state)
        if self.activation is not None and ndim < _BATCHED_NDIM.get(type(re), 0):
            raise ValueError(f"with an activation, input needs a batch axis, got {ndim}D input")
        return as_input(self._call_children(parts, form))


def _are_unlike(pair: tuple[Any, ...]) -> bool:
    if len(pair) != 2 or not (isinstance(pair[0], Tensor) and isinstance(pair[1], Tensor)):
        return False
    return pair[0].shape != pair[1].shape or pair[0].dtype != pair[1].dtype
