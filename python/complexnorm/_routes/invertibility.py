"""Whether backward can recover the whitened samples from the output, and do without the input."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._core.call import COMPLEX_OR_PAIR, Call, Settings, channels_of
from .._core.torch_private import hidden_from_modes, version_of
from .._kernels import launch


def is_capturing(x: Tensor) -> bool:
    """During the capture of a CUDA graph, no answer can be read from the device."""
    if not x.is_cuda:
        return False
    with torch.cuda.device(x.device):
        return torch.cuda.is_current_stream_capturing()


def is_invertible(call: Call) -> bool:
    """It waits for a GPU. The parameters must be plain tensors."""
    with hidden_from_modes():  # the answer changes no value, so they need not see the question
        return bool(launch.test_invertibility(_without_samples(call)))


class InvertibilityTests:
    """Tests the layers of one model together, so that its forward waits for a GPU only once.

    A layer that finds no answer waiting tests itself and all that came after it before. If a weight
    changes unseen in between, the kernel gives an unsafe channel NaN gradients, never wrong ones.
    """

    def __init__(self) -> None:
        self._calls: dict[Hashable, Call] = {}  # each layer's latest, in the order of their first
        self._answers: dict[Hashable, tuple[list[object], bool]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def is_invertible(self, layer: Hashable, call: Call) -> bool:
        """`layer` is anything that stands for the caller."""
        stamp, answer = self._answers.pop(layer, (None, False))
        if stamp == _stamp(call):
            return answer
        self._calls[layer] = _without_samples(call)
        layers, device = list(self._calls), call.input[0].device
        later = {key: self._calls[key] for key in layers[layers.index(layer) :]}
        calls = {key: other for key, other in later.items() if other.input[0].device == device}
        answers = torch.stack(list(map(launch.test_invertibility, calls.values()))).tolist()
        for (key, other), answer in zip(calls.items(), answers, strict=True):
            if key != layer:
                self._answers[key] = _stamp(other), answer
        return bool(answers[0])


def _stamp(call: Call) -> list[object]:
    """Changes when the answer may."""
    parameters = [(p.data_ptr(), version_of(p)) for p in call.weight + call.bias + call.slope]
    return [call.input[0].dtype.to_real(), call.settings.negative_slope, *parameters]


def _without_samples(call: Call) -> Call:
    """The test reads only the parameters, and the input's dtype and channels."""
    x = call.input[0]
    shape = 0, channels_of(call.input, call.settings)
    empty = torch.empty(shape, dtype=x.dtype.to_real(), device=x.device)
    settings = Settings(
        layout=COMPLEX_OR_PAIR,
        channel_dim=1,
        batch_statistics=True,
        eps=call.settings.eps,
        negative_slope=call.settings.negative_slope,
    )
    weight, bias, slope = (
        tuple(map(Tensor.detach, tensors)) for tensors in (call.weight, call.bias, call.slope)
    )
    return replace(
        call, input=(empty, empty), settings=settings, weight=weight, bias=bias, slope=slope
    )
