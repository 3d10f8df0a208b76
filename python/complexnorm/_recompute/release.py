"""What a norm does when it is called: it releases what the norms before it can recompute."""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from .._core.call import Call, Form, Result, Spec, State, backward_reads_samples
from .._core.containers import tensors_in
from .._core.input import Input, shaped_like
from .._core.torch_private import (
    CAN_REPLACE_SAVED_TENSORS,
    base_of,
    is_capturing,
    is_recomputing,
    under_compiled_autograd,
    under_saved_tensor_hooks,
)
from .._routes import normalize as routes
from .._routes.checked import checked_call
from .._routes.choice import is_watched, suits_kernels
from .chains import Node, is_mod_relu, note, read_saved, replay_of, slot_of
from .replays import NormReplay, StandIn

# Below this, the bookkeeping costs more time than the memory is worth.
_LEAST_BYTES = 256 * 1024
_MOST_NODES = 256
_WALKED = "complexnorm.walked"

# The replays of the norms whose backward is still to come. Without any, no norm has to walk.
pending: set["weakref.ref[NormReplay]"] = set()
# Weak, as a Function that is defined within a forward may refer to its tensors.
_saved_names: "weakref.WeakKeyDictionary[type, list[str]]" = weakref.WeakKeyDictionary()


def normalize(input: Input, form: Form, spec: Spec, state: State, recomputes: bool) -> Input:
    """Run a layer's call. Every norm releases tensors, also one that does not recompute its own."""
    records = torch.is_grad_enabled()
    recomputes = records and recomputes and is_worth_replaying(tensors_in(input), state)
    if not (recomputes or (records and pending)):
        return routes.normalize(input, form, spec, state)
    call = checked_call(input, form, spec, state)
    is_free = any(call.needs()) and obstacle(call) is None
    for slot, _, stand_in in replaceable(call.input) if is_free and pending else ():
        slot.register_hooks(lambda _, packed=stand_in: packed, StandIn.unpack)
    result = routes.run(call)
    if is_free and recomputes:
        make_replayable(call, result)
    return shaped_like(result.output, input, form)


def is_worth_replaying(input: Sequence[Tensor], state: State) -> bool:
    """Weigh the output against the parameters that a replay copies, which can be as large."""

    def size(tensors: Sequence[Tensor]) -> int:
        return sum([tensor.numel() * tensor.element_size() for tensor in tensors])

    return size(input) >= _LEAST_BYTES + size(state.weight + state.bias)


def obstacle(call: Call) -> str | None:
    """Say why this call must leave saved tensors alone, or return None."""
    if not CAN_REPLACE_SAVED_TENSORS:
        return "this torch cannot replace saved tensors"
    if call.spec.inplace:
        return "it works in place"
    if is_watched(sum(call.state, call.input)) or not suits_kernels(call):
        return "it runs without the kernels, or under a mode, a tracer or a transform"
    if under_saved_tensor_hooks() or is_recomputing():
        return "it runs under a checkpoint or other saved-tensor hooks"
    if under_compiled_autograd() or is_capturing(call.input[0]):
        return "it runs under compiled autograd or graph capture"
    return None


def make_replayable(call: Call, result: Result) -> NormReplay | None:
    """Note on the output's node how to compute it again, if its backward keeps the input anyway."""
    node = result.output[0].grad_fn
    if node is None or not backward_reads_samples(call):
        return None
    if any(isinstance(base_of(part), nn.Parameter) for part in call.input):  # FSDP frees those
        return None
    replay = NormReplay(call, result)
    # The node has saved the statistics, so they own the replay for just as long as it keeps x.
    vars(result.statistics)["_complexnorm_replay"] = replay
    pending.add(weakref.ref(replay, pending.discard))
    for index in range(len(result.output)):
        note(node, index, replay)
    return replay


def replaceable(tensors: Iterable[Tensor]) -> Iterator[tuple[Any, Tensor, StandIn]]:
    """Yield the slot, the value and a stand-in of each saved tensor that can be recomputed."""
    for node in _new_nodes_before(tensors):
        found = []  # all are read before the caller replaces any
        for name in _names_saved_by(node):
            # torch raises too, for a tensor that is modified, freed or unusual.
            with contextlib.suppress(Exception):
                if (saved := read_saved(node, name)).grad_fn is not None:
                    found.append(
                        (slot_of(node, name), saved, StandIn(replay_of(saved, node), saved))
                    )
        yield from found


def _new_nodes_before(tensors: Iterable[Tensor]) -> Iterator[Node]:
    """Walk back through the graph, as far as no earlier walk has come."""
    queue: deque[Node] = deque(tensor.grad_fn for tensor in tensors)
    count = 0
    while queue and count < _MOST_NODES:
        node = queue.popleft()
        if node is not None and (edges := node.next_functions) and _WALKED not in node.metadata:
            node.metadata[_WALKED] = True
            count += 1
            queue.extend(earlier for earlier, _ in edges)
            yield node


def _names_saved_by(node: Node) -> Sequence[str | int]:
    """Another's Python Function may do anything to its tensors, so those are left alone."""
    if isinstance(node, BackwardCFunction):
        return range(1, len(node.needs_input_grad) - 1) if is_mod_relu(node) else ()
    if (names := _saved_names.get(type(node))) is None:
        slots = [name for name in dir(node) if name.startswith("_raw_saved_")]
        names = _saved_names[type(node)] = [name.removeprefix("_raw_saved_") for name in slots]
    return names
