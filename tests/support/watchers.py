"""The ways to watch torch's operations. Each takes a model and its input, and gives the output."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from . import oracle
from .forms import as_leaf, map_parts, parts_of

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this torch has removed TorchScript"
)


class LoggingDispatchMode(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


class LoggingFunctionMode(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


class Tagged(torch.Tensor):
    """A subclass that has memory of its own."""


class Wrapper(torch.Tensor):
    """A subclass that has none, and passes each op on to the tensor inside."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )
        torch._C._set_conj(wrapper, inner.is_conj())
        wrapper.inner = inner.conj() if inner.is_conj() else inner
        return wrapper

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        inner_args, inner_kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*inner_args, **inner_kwargs))


class _Wrap(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: Wrapper(x.clone()))
    backward = staticmethod(lambda ctx, g: g.resolve_conj().inner)


class _Unwrap(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.inner.clone())
    backward = staticmethod(lambda ctx, g: Wrapper(g))


def _under(mode):
    def run(model, x):
        with mode():
            return model(x)

    return run


def _selective_checkpoint(saves):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if saves(op) else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return lambda model, x: checkpoint(model, x, use_reentrant=False, context_fn=contexts)


def _traced_by(trace):
    """The graph shares the model's state, which tracing must leave as it was."""

    def run(model, x):
        before = copy.deepcopy(model.state_dict())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graph = trace(model, x)
        model.load_state_dict(before)
        return graph(x)

    return run


def _make_fx(**options):
    return _traced_by(lambda model, x: make_fx(model, _allow_non_fake_inputs=True, **options)(x))


# Block writes to the result of `mul`, which torch refuses for any tensor that a policy has saved.
_UNSAVEABLE = (torch.ops.aten.mul.Tensor, torch.ops.aten.copy_.default)

WATCHERS = {
    "dispatch mode": _under(LoggingDispatchMode),
    "function mode": _under(LoggingFunctionMode),
    "subclass": lambda model, x: model(map_parts(lambda part: part.as_subclass(Tagged), x)),
    "wrapper subclass": lambda model, x: map_parts(_Unwrap.apply, model(map_parts(_Wrap.apply, x))),
    "checkpoint saving nothing": _selective_checkpoint(lambda op: False),
    "checkpoint saving our ops": _selective_checkpoint(lambda op: op.namespace == "complexnorm"),
    "checkpoint saving aten ops": _selective_checkpoint(
        lambda op: op.namespace == "aten" and op not in _UNSAVEABLE
    ),
    "checkpoint saving all": _selective_checkpoint(lambda op: op not in _UNSAVEABLE),
    "make_fx": _make_fx(),
    "make_fx before dispatch": _make_fx(pre_dispatch=True),
}
JIT_TRACE = _traced_by(lambda model, x: torch.jit.trace(model, (x,), check_trace=False))


class Block(nn.Module):
    """The layer twice, between ops that save tensors. It is free to overwrite its input."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        for _ in range(2):
            x = map_parts(torch.tanh, self.layer(map_parts(lambda part: 2 * part, x)))
        return x


def training_results(watcher, layer, x):
    model, x = Block(copy.deepcopy(layer)), as_leaf(x)
    y = parts_of(watcher(model, x))
    directions = [oracle.sample(part.shape, part.device, seed=3) for part in y]
    directions = [d if part.is_complex() else d.real for part, d in zip(y, directions, strict=True)]
    gradients = torch.autograd.grad(y, (*parts_of(x), *model.parameters()), directions)
    results = (*y, *gradients, *model.buffers())
    return [tensor.detach().as_subclass(torch.Tensor) for tensor in results]


def assert_as_in_eager_mode(watcher, layer, x):
    """The routes round alike, but one that keeps the output loses a few bits to recovering z."""
    expected = training_results(lambda model, x: model(x), layer, x)
    for found, eager in zip(training_results(watcher, layer, x), expected, strict=True):
        oracle.assert_close(found, eager, slack=25)
