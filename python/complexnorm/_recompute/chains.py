"""Finds from autograd's graph how a saved tensor can be computed again.

    norm -> views -> one activation -> views -> torch.complex -> views
    norm -> views -> ReLU -> clone -> views
    norm -> views -> modReLU -> views

Everything after the norm is optional. The norm's replay holds the version counter of its output,
the nodes of `complex` and modReLU hold their inputs, that of ReLU holds its result, and the last
link is the saved tensor itself. So a write to any link is seen, even under no_grad. A second
activation or a `stack` would hide one.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.torch_private import base_of, node_output_shape, prelu_kernel, version_of
from .._routes.mod_relu import ModReLUFunction, forward_outside_autograd
from .replays import NormReplay, OperationReplay, Replay, View

Node = Any  # of autograd's graph. Each kind has attributes of its own.

_NOTE = "complexnorm.replay"
_MOST_VIEWS = 8


class NotReplayableError(Exception):
    """The tensor stays saved."""


def note(node: Node, index: int, replay: Replay) -> None:
    """Record how to compute an output of the node. Weakly, as a node lives as long as the loss."""
    node.metadata[f"{_NOTE}.{index}"] = weakref.ref(replay)


def _noted(node: Node, index: int) -> Replay | None:
    reference = node.metadata.get(f"{_NOTE}.{index}")
    return None if reference is None else reference()


def is_mod_relu(node: Node) -> bool:
    return getattr(node, "_forward_cls", None) is ModReLUFunction


def slot_of(node: Node, name: str | int) -> Any:
    """Return where autograd keeps a saved tensor. A Python Function numbers them."""
    return (
        node._raw_saved_tensors[name]
        if isinstance(name, int)
        else getattr(node, "_raw_saved_" + name)
    )


def read_saved(node: Node, name: str | int) -> Tensor:
    """Return a tensor that the node has saved, if reading it has no effect and gives its values."""
    # A Python Function unpacks all of its tensors at once.
    slots = node._raw_saved_tensors if isinstance(name, int) else [slot_of(node, name)]
    # A list of tensors has no hook to ask for. Unpacking by a hook could rerun a checkpoint.
    if any(isinstance(slot, tuple) or slot.unpack_hook is not None for slot in slots):
        raise NotReplayableError
    # This raises if the tensor has been written to.
    tensor: Tensor = (
        node.saved_tensors[name] if isinstance(name, int) else getattr(node, "_saved_" + name)
    )
    if (
        type(tensor) not in (Tensor, torch.nn.Parameter)
        or tensor.is_conj()
        or tensor.is_neg()
        or tensor.untyped_storage().nbytes() == 0  # FSDP frees a parameter like that
    ):
        raise NotReplayableError
    return tensor


def replay_of(saved: Tensor, reader: Node) -> Replay:
    """Find the replay that gives the whole base of a tensor which `reader` has saved."""
    base = base_of(saved)
    node = base.grad_fn
    if node is None or type(base) is not Tensor:
        raise NotReplayableError
    replay = _noted(node, base.output_nr)
    if replay is None:
        replay = _new_replay(node, base, reader)
        note(node, base.output_nr, replay)
    if not (replay.gives(base) and all(norm.input_is_intact() for norm in replay.norms())):
        raise NotReplayableError
    return replay


def _new_replay(node: Node, result: Tensor, reader: Node) -> Replay:
    kind = type(node).__name__
    if kind in _ACTIVATIONS:
        norm, index, views = _norm_before(node)
        # ReLU leaves the same node in place as out of place, so the storage has to tell.
        writes = int(norm.original_storage(index) is result.untyped_storage())
        if norm.writes_to_output(index) == version_of(result) == writes:
            return OperationReplay(_ACTIVATIONS[kind](node), [_view(norm, index, views)], result)
    elif kind == "CloneBackward0" and _is_copy_for_overwriting(node, reader):
        norm, index, views = _norm_before(node)
        if norm.writes_to_output(index) == 1 and version_of(result) == 0 and not views:
            return OperationReplay(Tensor.detach, [_view(norm, index, views)], result)
    elif kind == "CloneBackward0" and version_of(result) == 0:
        if type(relu := node.next_functions[0][0]).__name__ == "ReluBackward0":
            source = read_saved(relu, "result")
            return OperationReplay(
                Tensor.detach, [View(replay_of(source, relu), 0, source)], result
            )
    elif kind == "ComplexBackward0" and version_of(result) == 0:
        parts = [read_saved(node, name) for name in ("real", "imag")]
        if not any(type(base_of(part).grad_fn) is type(node) for part in parts):
            operands = [View(replay_of(p, node), base_of(p).output_nr, p) for p in parts]
            return OperationReplay(torch.complex, operands, result)
    elif is_mod_relu(node) and version_of(result) == 0:
        bias, *parts = [read_saved(node, k) for k in range(len(node._raw_saved_tensors))]
        operands = [View(replay_of(p, node), base_of(p).output_nr, p) for p in parts]
        if all(isinstance(operand.replay, NormReplay) for operand in operands):
            forward = partial(forward_outside_autograd, node.form, bias.detach().clone())
            index = result.output_nr
            return OperationReplay(lambda *input: forward(*input)[index], operands, result)
    raise NotReplayableError


def _is_copy_for_overwriting(clone: Node, reader: Node) -> bool:
    """An activation that overwrites an input which it needs saves a clone of that input."""
    is_activation = type(reader).__name__ in _ACTIVATIONS
    return is_activation and reader.next_functions[0] == clone.next_functions[0]


def _norm_before(node: Node) -> tuple[NormReplay, int, list[Node]]:
    """Return the norm that gave the node's first input, its output's index, and views between."""
    views: list[Node] = []
    node, index = node.next_functions[0]
    while type(node).__name__ in _VIEWS and len(views) < _MOST_VIEWS:
        views.insert(0, node)
        node, index = node.next_functions[0]
    if node is None or not isinstance(norm := _noted(node, index), NormReplay):
        raise NotReplayableError
    return norm, index, views


def _view(norm: NormReplay, index: int, views: list[Node]) -> View:
    like = norm.meta_output(index)
    for node in views:
        like = _VIEWS[type(node).__name__](like, node)
    return View(norm, index, like)


def _signed(number: int) -> int:
    """Nodes give a negative integer as an unsigned one."""
    return number - 2**64 if number >= 2**63 else number


def _reshape(x: Tensor, node: Node) -> Tensor:
    return x.view(node_output_shape(node))


# After the first three come those that our own layers put on their outputs.
_VIEWS: dict[str, Callable[[Tensor, Node], Tensor]] = {
    "ViewAsRealBackward0": lambda x, node: torch.view_as_real(x),
    "ViewAsComplexBackward0": lambda x, node: torch.view_as_complex(x),
    "SelectBackward0": lambda x, node: x.select(
        *map(_signed, (node._saved_dim, node._saved_index))
    ),
    "PermuteBackward0": lambda x, node: x.permute(*map(_signed, node._saved_dims)),
    "ViewBackward0": _reshape,
    "ReshapeAliasBackward0": _reshape,
    "SqueezeBackward1": _reshape,
}


def _leaky_relu(node: Node) -> Callable[[Tensor], Tensor]:
    return partial(F.leaky_relu, negative_slope=node._saved_negative_slope)


def _prelu(node: Node) -> Callable[[Tensor], Tensor]:
    return partial(prelu_kernel, weight=read_saved(node, "weight").detach().clone())


# Each makes a function that does not refer to the node, which would be a cycle.
_ACTIVATIONS: dict[str, Callable[[Node], Callable[[Tensor], Tensor]]] = {
    "ReluBackward0": lambda node: torch.relu,
    "LeakyReluBackward0": _leaky_relu,
    "LeakyReluBackward1": _leaky_relu,
    "PreluKernelBackward0": _prelu,
    "GeluBackward0": lambda node: partial(F.gelu, approximate=node._saved_approximate),
    "SiluBackward0": lambda node: F.silu,
}
