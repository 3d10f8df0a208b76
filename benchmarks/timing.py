"""Times contenders in turns, so that a drift of the machine affects them all alike."""

import gc
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Step = Callable[[], object]

_LEAST_ROUNDS = 5

# By default glibc hands freed tensors back to the system at times, and whichever contender then
# takes the page faults loses. With these, all reuse warm memory, as under a caching allocator.
WARM_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
    "COMPLEXNORM_HUGE_PAGES": "0",
}


def use_warm_memory() -> None:
    """Start this program again with those settings, which glibc reads when a process starts."""
    if not WARM_MEMORY.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | WARM_MEMORY)


@dataclass(frozen=True)
class Timing:
    median: float  # seconds
    spread: float  # the interquartile range, over the median


def time_calls(step: Step, calls: int = 1) -> float:
    """The mean seconds of `calls` calls in a row."""
    _synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    _synchronize()
    return (time.perf_counter() - start) / calls


def measure(
    steps: Mapping[str, Step], seconds: float = 2.0, turn: float = 0.02
) -> dict[str, Timing]:
    """Give every step a turn in each round, in shuffled order, for about `seconds` in all."""
    calls = {}
    for name, step in steps.items():
        step()
        calls[name] = math.ceil(turn / time_calls(step))
    samples: dict[str, list[float]] = {name: [] for name in steps}
    order, shuffler = list(steps), random.Random(0)
    deadline = time.perf_counter() + seconds
    gc.disable()
    try:
        while len(samples[order[0]]) < _LEAST_ROUNDS or time.perf_counter() < deadline:
            shuffler.shuffle(order)
            for name in order:
                if calls[name] > 1:
                    steps[name]()  # a short step should not pay for its rival's use of the cache
                samples[name].append(time_calls(steps[name], calls[name]))
    finally:
        gc.enable()
    return {name: _summarize(times) for name, times in samples.items()}


def _summarize(times: list[float]) -> Timing:
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return Timing(median, (high - low) / median)


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
