"""Times a training step on a GPU, beside a device copy and real batch norm."""

import argparse
import contextlib
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from ..report import describe_machine
from . import plan, tables
from .worker import Worker

_REHEARSAL = "A rehearsal with small tensors on the CPU. These are not GPU figures."
# Each failure costs a new process, so a figure that never works must not use up the time.
_MOST_FAILURES = 3


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="check this program on the CPU")
    parser.add_argument("--cases", nargs="+", choices=plan.CASES, default=list(plan.CASES))
    parser.add_argument("--out", type=Path, default="out/gpu", help="for the JSON and the tables")
    return parser.parse_args()


def _describe(device: torch.device) -> dict[str, Any]:
    machine = describe_machine(device)
    if device.type != "cuda":
        return {"title": _REHEARSAL, **machine}
    if machine["cuda"] is None:
        sys.exit("complexnorm has no CUDA kernels here. `make check-gpu` builds them.")
    card = torch.cuda.get_device_properties(device)
    return {
        "title": f"{card.name}, torch {torch.__version__}",
        **machine,
        "capability": f"{card.major}.{card.minor}",
        "multiprocessors": card.multi_processor_count,
        "memory": card.total_memory,
        "L2": card.L2_cache_size,
        "cudnn": torch.backends.cudnn.version(),
    }


def _write(out: Path, machine: dict[str, Any], results: tables.Results) -> None:
    rows = [{**task._asdict(), **result} for task, result in results.items()]
    sections = [machine["title"], tables.step_table(results), tables.kernel_table(results)]
    texts = {
        "gpu-benchmark.json": json.dumps({"machine": machine, "results": rows}, indent=1),
        "gpu-benchmark.md": "\n\n".join([*sections, *tables.failures(results)]),
    }
    for name, text in texts.items():  # by renaming, so that being killed leaves whole files
        partial = out / f"{name}.partial"
        partial.write_text(text + "\n")
        partial.replace(out / name)


def main() -> None:
    arguments = _parse_arguments()
    if not (arguments.rehearse or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} sees no GPU. --rehearse needs none.")
    device = torch.device("cpu" if arguments.rehearse else "cuda")
    machine = _describe(device)
    arguments.out.mkdir(parents=True, exist_ok=True)

    results: dict[plan.Task, dict[str, Any]] = {}
    failed_in_a_row: Counter[tuple[str, str]] = Counter()
    with contextlib.closing(Worker(device)) as worker:
        for task in plan.tasks(arguments.cases):
            print(f"measuring {task.case}, {task.contender}, {task.figure}", flush=True)
            kind = task.figure, task.contender
            if failed_in_a_row[kind] < _MOST_FAILURES:
                results[task] = worker.run(task)
            else:
                results[task] = {"error": f"not tried, after {_MOST_FAILURES} such failures"}
            failed_in_a_row[kind] = failed_in_a_row[kind] + 1 if "error" in results[task] else 0
            _write(arguments.out, machine, results)

    failures = tables.failures(results)
    print("", tables.step_table(results), machine["title"], *failures, sep="\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
