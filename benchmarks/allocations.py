"""Counts the bytes that torch's CPU allocator hands out."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn


class Allocations(NamedTuple):
    alive: int  # at the end, while the action's result is still held
    peak: int


def allocations_of(action: Callable[[], object]) -> Allocations:
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = action()
    del result
    results: Any = profile.kineto_results
    events = sorted(results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    totals = list(itertools.accumulate(changes, initial=0))
    return Allocations(totals[-1], max(totals))


def alive_after(model: nn.Module, *arguments: object) -> int:
    """Return the bytes that a forward leaves alive: its output, and what backward needs."""
    return allocations_of(lambda: model(*arguments)).alive
