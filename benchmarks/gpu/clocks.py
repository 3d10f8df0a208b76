"""Three views of a step's time. In a rehearsal on the CPU, wall time stands in for device time."""

import itertools
import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from ..timing import measure, time_calls
from .workloads import Workload

_SECONDS = 0.1  # for each figure
_PROFILED_ROUNDS = 2
_DEVICE_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCH_FIELDS = ("grid", "block", "registers per thread", "est. achieved occupancy %")


def device_time(work: Workload, device: torch.device) -> dict[str, float]:
    """Seconds a step, by replaying a round as a CUDA graph, which leaves the host out."""
    on_gpu = device.type == "cuda"
    replay, results = _capture(work) if on_gpu else _imitate_capture(work)
    for result in results:
        result.fill_(torch.nan)
    replay()
    work.check(results)
    replays = min(50, max(5, round(_SECONDS / time_calls(replay))))
    if on_gpu:
        rounds = _between_events(replay, replays)
    else:
        rounds = [time_calls(replay) for _ in range(replays)]
    low, median, high = statistics.quantiles(rounds, n=4, method="inclusive")
    return {"seconds": median / work.steps, "spread": (high - low) / median}


def _capture(work: Workload) -> tuple[Callable[[], None], list[Tensor]]:
    # Handles and workspaces are made on a stream's first use, which must not be the capture.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work.run()
    with torch.cuda.graph(graph, stream=stream):  # which first waits for the device
        results = work.run()
    return graph.replay, results


def _imitate_capture(work: Workload) -> tuple[Callable[[], None], list[Tensor]]:
    results = work.run()

    def replay() -> None:
        for result, fresh in zip(results, work.run(), strict=True):
            result.copy_(fresh)

    return replay, results


def _between_events(replay: Callable[[], None], replays: int) -> list[float]:
    """The host does not wait between replays, so each is queued before the one before it ends."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for event in events:
        replay()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events)]


def eager_time(work: Workload, device: torch.device) -> dict[str, float]:
    """Wall seconds a step, as a training loop without graphs sees them."""
    work.check(work.run())
    timing = measure({"round": work.run}, _SECONDS)["round"]
    return {"seconds": timing.median / work.steps, "spread": timing.spread}


def kernel_times(work: Workload, device: torch.device) -> dict[str, Any]:
    """Each kernel's launches and seconds a step. A rehearsal lists torch's ops instead."""
    work.check(work.run())
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    with profile(activities=activities) as profiler:
        time_calls(work.run, _PROFILED_ROUNDS)  # it waits for the device before and after
    # Only the exported trace has the launches' geometry.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    categories = _DEVICE_CATEGORIES if on_gpu else ("cpu_op",)
    kept = [event for event in events if event.get("cat") in categories]
    return {"kernels": summarize_kernels(kept, _PROFILED_ROUNDS * work.steps)}


def summarize_kernels(events: list[dict[str, Any]], steps: int) -> list[dict[str, Any]]:
    if not events:
        raise RuntimeError("the profiler recorded no kernel. Is CUPTI available?")
    by_name = defaultdict(list)
    for event in sorted(events, key=lambda event: event["ts"]):
        by_name[event["name"]].append(event)
    return [
        {
            "name": name,
            "launches": len(launches) / steps,
            "seconds": sum(launch["dur"] for launch in launches) / 1e6 / steps,
            **{field: launches[0].get("args", {}).get(field) for field in _LAUNCH_FIELDS},
        }
        for name, launches in by_name.items()
    ]
