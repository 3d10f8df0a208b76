"""Runs the user's example on a model without leaving a trace on it."""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .snapshot import Snapshot, spare

Example = tuple[Any, ...] | Mapping[str, Any] | Callable[[nn.Module], Any]
Run = Callable[[], Any]


def check_example(example: object) -> None:
    if not (isinstance(example, tuple | Mapping) or callable(example)):
        raise TypeError(
            "example must be a tuple of the model's arguments, a dict of its keyword arguments, or "
            f"a function that runs the model, got {type(example).__name__}"
        )


def in_both_modes(model: nn.Module, example: Example, watch: Callable[[Run], None]) -> None:
    """Call watch(run) in training mode and in eval mode. The example has to work in only one."""
    errors = []
    for training in (True, False):
        with _without_trace(model, example) as run:
            with contextlib.suppress(NotImplementedError):  # an exported child has just one mode
                model.train(training)
            try:
                watch(run)
            except Exception as error:
                errors.append(error)
    if len(errors) == 2:
        raise errors[0]
    errors.clear()  # a traceback refers to this frame, and the cycle would keep the model alive


@contextlib.contextmanager
def _without_trace(model: nn.Module, example: Example) -> Iterator[Run]:
    """Give a function that runs the example, and then undo what was done to the model meanwhile.

    The example's arguments and the global random generators are put back too.
    """
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("example needs a model whose lazy layers have run once")
    with (
        torch.random.fork_rng(devices={t.device for t in tensors if t.is_cuda}),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),
        warnings.catch_warnings(),
        Snapshot() as snapshot,
    ):
        warnings.simplefilter("ignore")
        snapshot.callback(random.setstate, random.getstate())
        snapshot.callback(np.random.set_state, np.random.get_state(legacy=False))
        given = (
            example if isinstance(example, tuple) else (),
            dict(example) if isinstance(example, Mapping) else {},
        )
        args, kwargs = tree_map_only(Tensor, spare, given)
        snapshot.add(*model.modules(), *tensors, args, kwargs)
        for module in model.modules():
            vars(module).pop("_sync", None)  # the other ranks may not be running the example
        yield lambda: example(model) if callable(example) else model(*args, **kwargs)
