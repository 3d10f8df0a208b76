"""Notes what the example passes to some of the model's modules."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .._core.containers import tensors_in
from .._core.torch_private import version_of
from .._rules import outline
from .example import Example, Run, in_both_modes


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def map(self, function: Any) -> "Arguments":
        return tree_map_only(Tensor, function, self)  # type: ignore[no-any-return]


@dataclass
class Inputs:
    """The first call of each kind that one module got."""

    calls: dict[Hashable, Arguments] = field(default_factory=dict)
    objection: str | None = None  # to a rule


def inputs_of(
    modules: Collection[nn.Module], model: nn.Module, example: Example | None
) -> dict[nn.Module, Inputs]:
    found: dict[nn.Module, Inputs] = defaultdict(Inputs)
    versions: list[tuple[nn.Module, Tensor, int | None]] = []

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = found[module]
        try:
            kind = outline.of_arguments((args, kwargs))
        except TypeError as error:
            inputs.objection = str(error)
            return
        if kind not in inputs.calls:
            inputs.calls[kind] = Arguments(args, kwargs).map(lambda x: x.detach().clone())
        versions.extend((module, x, version_of(x)) for x in tensors_in((args, kwargs)))

    def watch(run: Run) -> None:
        with contextlib.ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            hooks.callback(versions.clear)
            run()
            for module, x, version in versions:
                if version_of(x) != version:  # our backward would need it
                    found[module].objection = "the model overwrites its input"

    if example is not None and modules:
        in_both_modes(model, example, watch)
    return dict(found)
