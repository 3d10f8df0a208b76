"""Runs the user's example on a model without leaving a trace on it."""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .snapshot import Snapshot, spare

Example = tuple[Any, ...] | Callable[[nn.Module], Any]


def check_example(example: object) -> None:
    if not (isinstance(example, tuple) or callable(example)):
        raise TypeError(
            "example must be a tuple of the model's arguments, or a function that runs the model, "
            f"got {type(example).__name__}"
        )


@contextlib.contextmanager
def without_trace(model: nn.Module, example: Example) -> Iterator[Callable[[], Any]]:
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
        arguments = () if callable(example) else tree_map_only(Tensor, spare, example)
        snapshot.add(*model.modules(), *tensors, arguments)
        for module in model.modules():
            vars(module).pop("_sync", None)  # the other ranks may not be running the example
        yield lambda: example(model) if callable(example) else model(*arguments)
