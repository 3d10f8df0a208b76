"""CUDA graphs, and a stand-in on the CPU with which code that uses them can be rehearsed."""

from collections.abc import Callable

import torch
from torch import Tensor

Work = Callable[[], list[Tensor]]


def warm_up(work: Work, device: torch.device) -> None:
    """Run `work` on a side stream, as torch asks before a capture."""
    streams = torch.get_device_module(device)
    streams.synchronize()
    with streams.stream(streams.Stream()):
        work()
    streams.synchronize()


def capture(work: Work, device: torch.device) -> Work:
    """Return a function that replays `work`, and returns its results. Capturing runs nothing."""
    if device.type != "cuda":
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work()

    # The graph reads the tensors of `work`, so this keeps that alive.
    def replay(_: Work = work) -> list[Tensor]:
        graph.replay()
        return results

    return replay
