"""Swaps modules inside a model."""

from collections.abc import Callable

from torch import nn


def replace_modules(
    model: nn.Module, replacement: Callable[[nn.Module], nn.Module | None]
) -> nn.Module:
    """Put replacement(module) in each module's place, or look inside it if that gives None.

    A module that occurs several times is asked about once, and stays shared.
    """
    done: dict[nn.Module, nn.Module] = {}

    def visit(module: nn.Module) -> nn.Module:
        if module not in done:
            new = replacement(module)
            done[module] = module if new is None else new
            if new is None:
                # Not named_children(), which lists a repeated child only once.
                for name, child in module._modules.items():
                    if child is not None:
                        module._modules[name] = visit(child)
        return done[module]

    return visit(model)
