"""Times complexnorm against torch's real layers, other libraries and the memory floor."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch

from . import backend, calls, memory, ratios, report
from .cases import AWKWARD_CASES, CASES, PER_SAMPLE_CASES
from .table import Row, measure_case
from .timing import WARM_MEMORY, Timing, use_warm_memory

_ALL_CASES = CASES | AWKWARD_CASES | PER_SAMPLE_CASES


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--short", action="store_true", help="the table, against torch alone")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument(
        "--cases", nargs="+", choices=_ALL_CASES, help="only these rows of the table"
    )
    parser.add_argument("--cold", action="store_true", help="with the default allocator and pages")
    parser.add_argument("--out", type=Path, default="out", help="for the JSON and the chart")
    return parser.parse_args()


def _progress(text: str) -> None:
    print(f"measuring {text}", file=sys.stderr, flush=True)


def _large_with_default_allocator() -> Row:
    environment = {name: value for name, value in os.environ.items() if name not in WARM_MEMORY}
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "benchmarks",
            "--cold",
            "--cases",
            "large",
            "--out",
            folder,
        ]
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
        (row,) = json.loads(Path(folder, "benchmark.json").read_text())["table"]
    timings = {contender: Timing(**timing) for contender, timing in row["timings"].items()}
    return Row("large, default allocator", row["nbytes"], row["eager"], timings)


def _plain_pytorch_backend() -> dict[str, dict[str, float]]:
    environment = os.environ | {"COMPLEXNORM_BACKEND": "reference"}
    command = [sys.executable, "-m", "benchmarks.backend"]
    return dict(json.loads(subprocess.check_output(command, env=environment)))


def main() -> None:
    arguments = _parse_arguments()
    if not arguments.cold:
        use_warm_memory()
    device, everything = arguments.device, not (arguments.short or arguments.cases)
    torch.manual_seed(0)
    machine = report.describe_machine(device)
    print(", ".join(f"{key}: {value}" for key, value in machine.items()))

    rows, names = [], arguments.cases or list(_ALL_CASES)
    for number, name in enumerate(names, 1):
        _progress(f"{name} ({number} of {len(names)})")
        rows.append(measure_case(_ALL_CASES[name], device, arguments.short))
    if everything and device.type == "cpu":
        rows.append(_large_with_default_allocator())
    print(f"\n{report.main_table(rows)}\n")

    small_calls = calls.speed_ups(device) if everything else {}
    if small_calls:
        print(f"{calls.table(small_calls)}\n")

    extras: dict[str, float] = {}
    for measurement in ratios.ALL if everything else ():
        _progress(measurement.__name__.replace("_", " "))
        extras.update(measurement(device, 3))
    if extras:
        print(report.markdown(["Ratio", "Value"], [(k, f"{v:.2f}") for k, v in extras.items()]))

    without_kernels = {}
    if everything and device.type == "cpu":
        _progress("the plain-PyTorch backend")
        without_kernels = _plain_pytorch_backend()
        print(f"\n{backend.table(without_kernels)}")

    sizes = memory.measure_memory() if everything else {}
    if sizes:
        print(f"\n{memory.memory_table(sizes)}")

    arguments.out.mkdir(parents=True, exist_ok=True)
    results = {
        "machine": machine,
        "table": [asdict(row) for row in rows],
        "small calls": small_calls,
        "ratios": extras,
        "plain-PyTorch backend": without_kernels,
        "memory": sizes,
    }
    (arguments.out / "benchmark.json").write_text(json.dumps(results, indent=1))
    if importlib.util.find_spec("matplotlib"):
        report.draw_chart(rows, machine, arguments.out / "benchmark.png")
    else:
        print("matplotlib is not installed, so there is no chart", file=sys.stderr)
    print(f"\nwritten to {arguments.out}/")


if __name__ == "__main__":
    main()
