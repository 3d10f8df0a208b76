"""Swaps modules inside a model."""

from collections.abc import Callable

from torch import nn

Replacement = Callable[[nn.Module], nn.Module | None]


def replace_modules(model: nn.Module, replacement: Replacement) -> nn.Module:
    """Put replacement(module) in each module's place, or look inside it if that gives None.

    A module that occurs several times is asked about once, and stays shared.
    """
    return _visit(model, replacement, done={})


# Not a closure: one that calls itself is a cycle, and would keep the model alive.
def _visit(
    module: nn.Module, replacement: Replacement, done: dict[nn.Module, nn.Module]
) -> nn.Module:
    if module not in done:
        new = replacement(module)
        done[module] = module if new is None else new
        if new is None:
            # Not named_children(), which lists a repeated child only once.
            for name, child in module._modules.items():
                if child is not None:
                    module._modules[name] = _visit(child, replacement, done)
    return done[module]
