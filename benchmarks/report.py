"""Results as Markdown and as a chart."""

import platform
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

import complexnorm as cn

from .table import Row

# The rows that the chart and the manual show.
_HEADLINES = {
    "large": "Batch norm, 120 MiB",
    "medium": "Batch norm, 16 MiB",
    "medium, channels last": "The same, channels last",
    "frame": "Batch norm, one frame",
    "instance": "Instance norm",
    "group": "Group norm",
    "layer": "Layer norm",
    "rms": "RMS norm",
}


def describe_machine(device: torch.device) -> dict[str, Any]:
    huge_pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "threads": torch.get_num_threads(),
        "huge_pages": huge_pages.read_text().strip() if huge_pages.exists() else None,
        **cn.build_info(),
    }


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields.get('cpu family')})"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main_table(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        ours = row.timings["ours"]
        speedups = (row.speedup(name) for name in ("real", "eager", "compiled"))
        return [
            row.case,
            f"{1e3 * ours.median:.3g}",
            f"{100 * ours.spread:.0f}%",
            f"{row.bandwidth:.0f}",
            *("-" if speedup is None else f"{speedup:.2f}x" for speedup in speedups),
            f"{ours.median / row.timings['floor'].median:.2f}",
            f"{1e3 * row.timings['ours, eval'].median:.3g}",
            f"{row.eval_speedup:.2f}x",
            row.eager,
        ]

    header = ["Case", "ms", "Spread", "GB/s", "Over real", "Over eager", "Over compiled"]
    return markdown(
        [*header, "Time / floor", "Eval ms", "Eval over real", "Fastest eager"], map(cells, rows)
    )


def draw_chart(rows: Sequence[Row], machine: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure  # only the chart needs it

    rows = [row for name in _HEADLINES for row in rows if row.case == name] or rows
    series = {
        "training step": [row.speedup("real") or 0 for row in rows],
        "eval": [row.eval_speedup for row in rows],
    }
    figure = Figure(figsize=(8, 1.2 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for shift, (label, speedups) in zip((-0.2, 0.2), series.items(), strict=True):
        bars = axes.barh([i + shift for i in range(len(rows))], speedups, 0.38, label=label)
        axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), [_HEADLINES.get(row.case, row.case) for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0.08)
    axes.set_xlabel("speed-up over torch's real layer, which does not whiten")
    axes.set_title(f"{machine['device']}, {machine['threads']} threads, torch {machine['torch']}")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
