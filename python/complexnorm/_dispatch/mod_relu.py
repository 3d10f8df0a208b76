"""Runs modReLU, by its ops or by the reference."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._backends import loader, ops
from .._backends.reference.inference import along_axis, on_parts
from .._core import torch_private as private
from .._core.call import HALVES, Form, channels_of
from .._core.checks import check_memory
from .._core.forms import Input, as_input, check_input, check_parts, join_parts, split_parts
from .._core.packing import Tensors
from .traceable import refuse_transforms
from .validate import check_beside, check_is_local, check_shape


def check_and_run(input: Input, form: Form, bias: Tensor, by_angle: bool = False) -> Input:
    """With `by_angle`, 0 has the direction `exp(i angle(0))`, as in other libraries' layers."""
    if not is_dynamo_compiling():
        served = loader.fast_mod_relu(input, form.layout, form.channel_dim, bias, by_angle)
        if served is not None:
            return served  # type: ignore[no-any-return]
    parts, code, ndim = check_parts(input, form.layout)
    channel_dim = form.channel_dim
    if ndim >= 2:
        return as_input(run(*check_input(input, form), bias, by_angle))
    is_shared = isinstance(bias, Tensor) and bias.numel() == 1 and code != HALVES
    if not (is_shared or -ndim <= channel_dim < ndim):
        raise ValueError(f"channel_dim must be one of the input's {ndim} axes, got {channel_dim}")
    padded = as_input(tuple([part[(None,) * (2 - ndim)] for part in parts]))
    output = run(*check_input(padded, Form(code, 1)), bias, by_angle)
    return as_input(tuple([y.reshape_as(parts[0]) for y in output]))


def run(input: Tensors, form: Form, bias: Tensor, by_angle: bool = False) -> Tensors:
    """Run a call whose input has been checked."""
    check_is_local(input)
    check_shape("bias", (bias,), [(1,), (channels_of(input, form),)], "the input's channels")
    check_beside("bias", bias, input[0].device)
    if _suits_kernels(input, bias):
        if not private.is_watched(input):
            loader.load_fast_path(input[0].device)  # for the next call
        return tuple(
            ops.run_op(_FORWARD, list(input), bias, form.layout, form.channel_dim, by_angle)
        )
    check_memory("bias", (bias,))
    return _by_reference(input, form, bias, by_angle)


def _suits_kernels(input: Tensors, bias: Tensor) -> bool:
    if private.under_func_transform() or private.has_tangent((*input, bias)):
        return False
    # A stored graph must not hold a private op.
    if torch.compiler.is_compiling():
        is_stored = private.is_exporting() or torch.onnx.is_in_onnx_export()
    else:
        is_stored = private.is_jit_tracing()
    return not is_stored and input[0].numel() > 0 and loader.has_kernels(input[0].device)


def _by_reference(input: Tensors, form: Form, bias: Tensor, by_angle: bool) -> Tensors:
    re, im = split_parts(input, form)
    wide = torch.promote_types(re.dtype, torch.float32)
    bias = along_axis(bias.to(wide), re, form.channel_dim)
    y_re, y_im = on_parts(re.to(wide), im.to(wide), bias)
    if by_angle:
        y_re = torch.where((re == 0) & (im == 0), bias.relu().copysign(re.detach()), y_re)
    return join_parts((y_re.to(re.dtype), y_im.to(re.dtype)), input, form)


class ModReLUFunction(torch.autograd.Function):
    """The autograd node of modReLU's op. It saves only its arguments."""

    @staticmethod
    def forward(ctx: Any, form: Form, by_angle: bool, bias: Tensor, *input: Tensor) -> Tensors:
        ctx.form, ctx.by_angle = form, by_angle
        ctx.save_for_backward(bias, *input)
        with private.below_autograd():
            return tuple(
                ops.run_op(_FORWARD, list(input), bias, form.layout, form.channel_dim, by_angle)
            )

    @staticmethod
    def backward(ctx: Any, *grad_output: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        found = iter(
            _gradients(
                ctx.saved_tensors,
                grad_output,
                needs,
                ctx.form.layout,
                ctx.form.channel_dim,
                ctx.by_angle,
            )
        )
        return None, None, *[next(found) if need else None for need in needs]


def _gradients(
    saved: Sequence[Tensor],
    grad_output: Sequence[Tensor],
    needs: Sequence[bool],
    layout: int,
    channel_dim: int,
    by_angle: bool,
) -> list[Tensor]:
    """Return the gradients that are needed of the saved tensors: the bias, and then the input."""
    (bias, *input), (needs_bias, *needs_parts) = saved, needs
    check_memory("each saved tensor", saved)
    is_batched = not torch.compiler.is_compiling() and any(
        map(private.is_batched_gradient, grad_output)
    )
    create_graph = torch.is_grad_enabled()
    if not (create_graph or is_batched) and _suits_kernels(tuple(grad_output), bias):
        settings = layout, channel_dim, by_angle, any(needs_parts), needs_bias
        found = ops.run_op(_BACKWARD, list(grad_output), input, bias, *settings)
        of_bias = [found.pop()] if needs_bias else []
        return of_bias + list(itertools.compress(found, needs_parts))
    with torch.enable_grad():
        aliases = [t.view_as(t) for t in saved]  # the two parts may be one tensor
        output = _by_reference(tuple(aliases[1:]), Form(layout, channel_dim), aliases[0], by_angle)
    wanted = list(itertools.compress(aliases, needs))
    return list(torch.autograd.grad(output, wanted, grad_output, create_graph=create_graph))


loader.python_backward["mod_relu"] = _gradients


def _forward_with_autograd(
    input: list[Tensor], bias: Tensor, layout: int, channel_dim: int, by_angle: bool
) -> list[Tensor]:
    refuse_transforms((input, bias))
    return list(ModReLUFunction.apply(Form(layout, channel_dim), by_angle, bias, *input))


def _fake_backward(grad_output: Any, input: list[Tensor], bias: Tensor, *rest: Any) -> list[Tensor]:
    *_, needs_input, needs_bias = rest
    return list(map(torch.empty_like, input * needs_input + [bias] * needs_bias))


# csrc/binding/private_ops.cpp has their kernels.
_OPERANDS = "Tensor[] input, Tensor bias, int layout, int channel_dim, bool by_angle"
ops.library.define(f"_modrelu({_OPERANDS}) -> Tensor[]")
ops.library.impl("_modrelu", _forward_with_autograd, "Autograd")
torch.library.register_fake(
    "complexnorm::_modrelu", lambda input, *_: list(map(torch.empty_like, input)), lib=ops.library
)
_FORWARD = torch.ops.complexnorm._modrelu.default
_BACKWARD = ops.define(
    "_modrelu_backward",
    f"(Tensor[] grad_output, {_OPERANDS}, bool needs_input, bool needs_bias) -> Tensor[]",
    _fake_backward,
)
