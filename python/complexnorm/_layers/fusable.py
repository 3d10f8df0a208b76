"""What the layers that can apply an activation have in common."""

from .._core.call import Call
from .._core.checks import Input
from .._routes.normalize import normalize
from .activation import Activation, normalize_and_activate
from .base import ComplexNorm
from .fusion import Fusion


class FusableNorm(ComplexNorm):
    """It applies an activation of its own, or one outside it that `convert` has fused it with."""

    activation: Activation | None
    _fusion: Fusion | None = None

    def _run(self, call: Call, may_fuse: bool = True) -> Input:
        activation = self._modules.get("activation")  # getattr is ten times slower for a module
        if activation is not None or (activation := self.activation) is not None:
            return normalize_and_activate(call, activation, self._channels())
        fusion = self._fusion
        return fusion.normalize(self, call) if fusion is not None and may_fuse else normalize(call)
