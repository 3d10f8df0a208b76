"""Opens pickles of models that an earlier release had fused with their activations."""

from typing import Any


class Dropped:
    """Stands for a norm's record of its fusion, which the norm drops when it is loaded."""

    def __init__(self, *arguments: object) -> None:
        pass


def new_activation(kind: type) -> Any:
    """Make an activation of its own class, where the pickle asks for a subclass of it."""
    return object.__new__(kind)
