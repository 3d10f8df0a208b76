"""The drop-in for layers that are made of two real batch norms."""

from typing import Any

from torch import nn

from .._core.call import SPLIT, Call, Settings, Update
from .._core.checks import Input, check_eps
from .._core.collectives import GroupHandle
from .._core.packing import Tensors
from .._core.torch_private import RealBatchNorm, call_is_only_forward
from .._layers.activation import call_activation
from .._layers.base import widen_statistics
from .._libraries.state_formats import COUNTER, PER_PART
from .._reference.forms import join_parts, split_parts
from .._routes.normalize import run_in_steps
from .base import WithChildren, joint_state, of_both_children
from .children import CHILD_CLASSES, set_sync
from .layer import DropIn


def settings_of(child: Any) -> tuple[bool, float, float | None, bool]:
    """What the children must agree on, to be computed together."""
    return child.training, child.eps, child.momentum, child.track_running_stats


class SplitDropIn(WithChildren, DropIn):
    momentum = of_both_children("momentum")
    affine = of_both_children("affine")
    track_running_stats = of_both_children("track_running_stats")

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
        tensors, code, channel_dim = self._checked_input(input, layout)
        settings = Settings(
            layout=code,
            channel_dim=channel_dim,
            batch_statistics=True,
            eps=0.0,
            statistic=SPLIT,
            inplace=self.inplace,
        )
        re, im = self._state_owners()
        state = _joint_state(re, im)
        if state is None:
            return run_in_steps(Call(tensors, settings), self._call_children)

        weight, bias, mean, var, counters = state
        settings.eps = check_eps(re.eps)
        call = Call(tensors, settings, weight=weight, bias=bias, packings=PER_PART.packings)
        has_statistics = bool(mean and var)
        if self.use_global_stats:
            self._check_can_freeze(has_statistics)
        elif re.training:
            if re._sync is not None:
                settings.process_group = re._sync.group_to_sync_with()
            if has_statistics and re.track_running_stats:
                if widen_statistics(re) | widen_statistics(im):
                    mean, var = self._stored("mean"), self._stored("cov")
                call.running_mean, call.running_cov = mean, var
                call.update = Update(re.momentum, counters)
            return self._run(call)
        # Unlike the other libraries' layers, torch's uses statistics that it has stopped tracking.
        if has_statistics:
            call.running_mean, call.running_cov, settings.batch_statistics = mean, var, False
        return self._run(call)

    def _call_children(self, call: Call) -> Tensors:
        input, settings = call.input, call.settings
        frozen: list[nn.Module] = []
        if self.use_global_stats:
            norms = self._real_norms()
            self._check_can_freeze(all(norm.running_mean is not None for norm in norms))
            frozen = [norm for norm in norms if norm.training]
        (re, im), (x_re, x_im) = self._state_owners(), split_parts(input, settings)
        for norm in frozen:
            norm.training = False
        try:
            output = join_parts((re(x_re), im(x_im)), input, settings)
        finally:
            for norm in frozen:
                norm.training = True
        activation = self.activation
        return output if activation is None else call_activation(activation, output, settings)


def _joint_state(re: Any, im: Any) -> list[Tensors] | None:
    """The weights, biases, means, variances and counters, if one kernel can stand in for both."""
    if not (
        type(re) in CHILD_CLASSES
        and type(im) in CHILD_CLASSES
        and call_is_only_forward(re)
        and call_is_only_forward(im)
        and settings_of(re) == settings_of(im)
        and re._sync is im._sync
    ):
        return None
    parameters = joint_state(re, im, "_parameters", ("weight", "bias"))
    buffers = joint_state(re, im, "_buffers", ("running_mean", "running_var", COUNTER))
    return None if parameters is None or buffers is None else parameters + buffers
