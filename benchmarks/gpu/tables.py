"""The GPU benchmark's results as Markdown."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..report import markdown
from .plan import COPY, FALLBACK, FUSED, OURS, REAL, Task
from .workloads import SIZES_MOVED

Results = Mapping[Task, Mapping[str, Any]]

# What each of our passes reads and writes, in units of the input's size.
_SIZES = {
    "moments_kernel": 1,
    "forward_kernel": 2,
    "gradient_sums_kernel": 2,
    "backward_kernel": 3,
    "fused_forward_kernel": 3,
    "fused_backward_kernel": 5,
}


def step_table(results: Results) -> str:
    """Microseconds a training step. A figure that is not there, or not yet, is a dash."""
    pairs = dict.fromkeys((task.case, task.contender) for task in results)
    rows = [_step_row(results, *pair) for pair in pairs if pair[1] in (OURS, FUSED, FALLBACK)]
    header = ["Case", "Device, us", "Spread", "GB/s", "Copy, us", "Real, us", "Real is"]
    return markdown([*header, "Eager, us", "Real eager, us"], rows)


def _step_row(results: Results, case: str, contender: str) -> list[str]:
    def microseconds(figure: str, of: str) -> str:
        result = results.get(Task(figure, case, of), {})
        if "error" in result:
            return "failed"
        return f"{1e6 * result['seconds']:.1f}" if result else "-"

    label = case if contender == OURS else f"{case}: {contender}"
    device, spread, bandwidth = results.get(Task("device", case, contender), {}), "-", "-"
    if "seconds" in device:
        label += "" if device["exceeds L2"] else " (fits in L2)"
        spread = f"{device['spread']:.0%}"
        if contender != FALLBACK:  # which moves far more
            bandwidth = f"{SIZES_MOVED * device['nbytes'] / device['seconds'] / 1e9:.0f}"
    real = results.get(Task("device", case, REAL), {}).get("implementation")
    return [
        label,
        microseconds("device", contender),
        spread,
        bandwidth,
        microseconds("device", COPY),
        microseconds("device", REAL),
        "-" if real is None else "cuDNN" if "Cudnn" in real else "torch's own",
        microseconds("eager", contender),
        microseconds("eager", REAL),
    ]


def kernel_table(results: Results) -> str:
    """Our kernels in a step. The JSON also has those of real batch norm and of the fallback."""
    header = ["Case", "Kernel", "Launches", "us", "GB/s", "Grid", "Registers"]
    return markdown(header, _kernel_rows(results))


def _kernel_rows(results: Results) -> Iterator[list[str]]:
    for task, result in results.items():
        for kernel in result.get("kernels", []) if task.contender in (OURS, FUSED) else []:
            name, seconds = _short_name(kernel["name"]), kernel["seconds"]
            moved = _SIZES.get(name, 0) * result["nbytes"]
            yield [
                task.case if task.contender == OURS else f"{task.case}: {task.contender}",
                name,
                f"{kernel['launches']:.3g}",
                f"{1e6 * seconds:.1f}",
                f"{moved / seconds / 1e9:.0f}" if moved and seconds else "-",
                *(str(kernel[field] or "-") for field in ("grid", "registers per thread")),
            ]


def _short_name(name: str) -> str:
    """Without the return type, namespaces, template arguments and parameters."""
    qualified = re.split(r"[<(]", name.replace("(anonymous namespace)", ""))[0]
    return qualified.removeprefix("void ").rpartition("::")[2].strip()


def failures(results: Results) -> list[str]:
    return [
        f"FAILED: {task.case}, {task.contender}, {task.figure}: {result['error']}"
        for task, result in results.items()
        if "error" in result
    ]
