"""Runs the user's example, to see which calls modules get, and leaves no trace of it."""

import contextlib
import inspect
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..._core.collectives import GroupHandle
from .calls import Call, Signature, by_position, signature_of
from .snapshot import Snapshot, spare

Example = tuple[Any, ...] | Mapping[str, Any] | Callable[[nn.Module], Any]
Run = Callable[[], Any]


def check_example(example: object) -> None:
    if not (isinstance(example, tuple | Mapping | None) or callable(example)):
        raise TypeError(
            "example must be a tuple of the model's arguments, a dict of its keyword arguments, or "
            f"a function that runs the model, got {type(example).__name__}"
        )


def calls_in(
    example: Example, model: nn.Module, modules: Sequence[nn.Module]
) -> dict[nn.Module, list[Call | None]]:
    """List each module's distinct calls, with None for one that no rule could take.

    The example runs in training mode and in eval mode, and has to work in only one of them.
    """
    found: dict[nn.Module, list[Call | None]] = {}

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = list(inspect.signature(module.forward).parameters)
        taken = signature_of(*by_position(names, args, kwargs))
        call = Call(Signature(*taken[0]), tuple(taken[1].shape)) if taken else None
        if call not in found.setdefault(module, []):
            found[module].append(call)

    errors = []
    for training in (True, False):
        with _without_trace(model, example) as run:
            with contextlib.suppress(NotImplementedError):  # an exported child has just one mode
                model.train(training)
            for module in modules:  # the snapshot takes the hooks off again
                module.register_forward_pre_hook(note, with_kwargs=True)
            try:
                run()
            except Exception as error:
                errors.append(error)
    if len(errors) == 2:
        raise errors[0]
    errors.clear()  # a traceback refers to this frame, and the cycle would keep the model alive
    return found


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
            for name, value in list(vars(module).items()):
                if isinstance(value, GroupHandle):  # other ranks may not be running the example
                    del vars(module)[name]
        yield lambda: example(model) if callable(example) else model(*args, **kwargs)
