"""Runs the user's example on a model without leaving a trace on it."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._core.containers import map_tensors

Example = tuple[Any, ...] | Callable[[nn.Module], Any]


def check_example(example: object) -> None:
    if not (isinstance(example, tuple) or callable(example)):
        raise TypeError(
            "example must be a tuple of the model's arguments, or a function that runs the model, "
            f"got {type(example).__name__}"
        )


def run_example(model: nn.Module, example: Example) -> Any:
    if callable(example):
        return example(model)
    return model(*map_tensors(example, lambda x: _copy_of(x).clone()))  # it may overwrite them


@contextlib.contextmanager
def on_spare_state(model: nn.Module, training: bool) -> Iterator[None]:
    """Within this, the model works on copies of its tensors, alone, from the same random state.

    No gradient, version counter or hook of the real tensors is touched. The modules stay the same
    objects, as closures and lists may refer to them.
    """
    modules = [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
    attributes = [dict(vars(module)) for module in modules]
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("example needs a model whose lazy layers have run once")
    # TorchScript keeps its state where it cannot be swapped.
    scripted = [m for m in model.modules() if isinstance(m, torch.jit.ScriptModule)]
    modes = [module.training for module in scripted]
    buffers = [(b, b.clone()) for module in scripted for b in module.buffers(recurse=False)]
    gradients = [(p, p.grad) for module in scripted for p in module.parameters(recurse=False)]
    copies: dict[int, Tensor] = {}

    def spare(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = _copy_of(tensor)
        return copies[id(tensor)]

    with (
        torch.random.fork_rng(devices={t.device for t in tensors if t.is_cuda}),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        try:
            for module in modules:
                own = vars(module)
                own.pop("_sync", None)
                # An old pickle has OrderedDicts here, which map_tensors would pass by.
                own["_parameters"], own["_buffers"] = (
                    dict(own["_parameters"]),
                    dict(own["_buffers"]),
                )
                for name, value in own.items():
                    if not name.endswith("_hooks"):
                        own[name] = map_tensors(value, spare)
            for parameter, _ in gradients:
                parameter.grad = None
            model.train(training)
            yield
        finally:
            for module, before in zip(modules, attributes, strict=True):
                vars(module).clear()
                vars(module).update(before)
            for module, mode in zip(scripted, modes, strict=True):
                module.training = mode
            for buffer, value in buffers:
                buffer.data.copy_(value)
            for parameter, gradient in gradients:
                parameter.grad = gradient


def _copy_of(tensor: Tensor) -> Tensor:
    copy = tensor.detach().clone()
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(copy, tensor.requires_grad)
    return copy.requires_grad_(tensor.requires_grad)
