"""What is measured on a GPU, and in which order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from .. import cases
from ..cases import MEDIUM, Case

_GIGABYTE = Case("1 GB", (32, 32, 256, 512))
_MORE_CASES = (
    # In these two, most vectors are misaligned, so the kernels move them number by number.
    Case("odd, channels last", (4, 45, 257, 65), channels_last=True),
    Case("odd, halves", (4, 45, 257, 65), form="halves"),
    replace(MEDIUM, name="medium, float64", dtype=torch.float64),
    Case("few long rows", (8, 65536), norm="layer"),
    Case("layer, bfloat16", (16, 256, 512), form="pair", dtype=torch.bfloat16, norm="layer"),
    _GIGABYTE,
    replace(_GIGABYTE, name="1 GB, channels last", channels_last=True),
    Case("1 GB, bfloat16", (64, 32, 256, 512), form="halves", dtype=torch.bfloat16),
)
CASES = {**cases.CASES, **cases.PER_SAMPLE_CASES, **{case.name: case for case in _MORE_CASES}}

COPY, REAL, OURS, FUSED, FALLBACK = "copy", "real", "ours", "ours with PReLU", "fallback"
_ONLY_FOR = {FUSED: ("medium", "1 GB"), FALLBACK: ("small", "medium", "large")}


class Task(NamedTuple):
    figure: str  # "device", "eager" or "kernels"
    case: str
    contender: str


def tasks(names: Sequence[str]) -> list[Task]:
    """The profiler comes after the timers, since it may slow every later launch in its process.

    The fallback comes last, in a process of its own.
    """
    return [
        Task(figure, name, contender)
        for contenders in ((OURS, FUSED, COPY, REAL), (FALLBACK,))
        for figure in ("device", "eager", "kernels")
        for name in names
        for contender in contenders
        if name in _ONLY_FOR.get(contender, names) and (contender != COPY or figure == "device")
    ]


def case_for(name: str, device: torch.device) -> Case:
    """A rehearsal on the CPU keeps each case's format, and shrinks its shape."""
    case = CASES[name]
    if device.type == "cuda":
        return case
    shape = tuple(min(size, 9) for size in case.shape)
    return replace(case, shape=shape, groups=9 if case.groups == case.channels else 3)
