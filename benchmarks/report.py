"""Results as Markdown and as a chart."""

import platform
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

import complexnorm as cn

from .table import Row

_BASELINES = {
    "real": "torch's real layer (no whitening)",
    "compiled": "torch.compile of a plain layer",
    "eager": "fastest eager layer",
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

    figure = Figure(figsize=(9, 1.4 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for slot, (baseline, label) in enumerate(_BASELINES.items()):
        bars = [(i, s) for i, row in enumerate(rows) if (s := row.speedup(baseline))]
        if bars:
            places, widths = [i + 0.28 * (slot - 1) for i, _ in bars], [s - 1 for _, s in bars]
            drawn = axes.barh(places, widths, 0.26, left=1, label=label)
            axes.bar_label(drawn, [f"{s:.1f}x" for _, s in bars], padding=3, fontsize=8)
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), [row.case for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel("speed-up of a training step (left of 1x, complexnorm is slower)")
    axes.set_title(f"{machine['device']}, {machine['threads']} threads, torch {machine['torch']}")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
