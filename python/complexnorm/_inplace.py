"""The rules of in-place use. Autograd has most of them too, but applies them after the write."""

import torch

from . import _eager
from ._call import Call, Parts, Route
from ._torch_private import is_restricted_view, view_base

PLAIN_RELU = (
    "inplace=True cannot be combined with ReLU, because backward cannot recover the negative side "
    "from the output. Use LeakyReLU or PReLU, or inplace=False."
)


def run(route: Route, call: Call) -> Parts:
    parts = call.batch.parts
    if call.parameters.negative_slope == 0:
        raise ValueError(PLAIN_RELU)
    if not torch.compiler.is_compiling():
        _check_writable(call)
    if route is _eager.run and not any(part.is_conj() or part.is_neg() for part in parts):
        return route(call)

    # Only the eager kernels can write over their input, and only where its memory holds its values.
    copies = call.batch._replace(parts=tuple(part.clone() for part in parts))
    outputs = route(call._replace(batch=copies, inplace=False))
    for part, output in zip(parts, outputs, strict=True):
        part.copy_(output)
    return parts


def _check_writable(call: Call) -> None:
    parts = call.batch.parts
    if len(parts) == 2 and parts[0] is parts[1]:
        _refuse("is the same tensor twice")
    records_graph = _eager.records_graph(call)
    for part in parts:
        if any(n > 1 and step == 0 for n, step in zip(part.shape, part.stride(), strict=True)):
            _refuse("has overlapping memory")
        if part.is_inference() and not torch.is_inference_mode_enabled():
            _refuse("was made in inference mode")
        if not records_graph:
            continue
        base = view_base(part)
        owner = part if base is None else base
        if (part.is_leaf and part.requires_grad) or (owner.is_leaf and owner.requires_grad):
            _refuse("is a leaf that requires a gradient, or a view of one")
        if base is not None and len(parts) == 2:
            _refuse("is a pair of views while gradients are needed")
        if base is not None and is_restricted_view(part):
            _refuse(
                "is a view that autograd protects, as the outputs of chunk and of module hooks are"
            )


def _refuse(reason: str) -> None:
    raise RuntimeError(
        f"inplace=True cannot overwrite this input: it {reason}. Pass a clone, or inplace=False."
    )
