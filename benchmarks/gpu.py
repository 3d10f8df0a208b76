"""Times a training step on a GPU beside torch's real layer, and each pass beside a device copy."""

import argparse
import math
import re
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from . import contenders, graphs
from .cases import AWKWARD_CASES, CASES, MEDIUM, PER_SAMPLE_CASES, Case, pack
from .contenders import Contender
from .report import markdown
from .timing import measure, time_calls

_HUGE = Case("huge", (16, 32, 256, 256))  # 256 MiB
_HUGE_LAYER = Case("huge layer", (64, 1024, 512), norm="layer")
_MORE_CASES = (
    replace(MEDIUM, name="medium, float64", dtype=torch.float64),
    Case("few long rows", (8, 65536), norm="layer"),
    Case("small groups", (1024, 256, 2, 2), norm="group", groups=32),
    _HUGE,
    replace(_HUGE, name="huge, channels last", channels_last=True),
    Case("huge, bfloat16", (32, 32, 256, 256), form="halves", dtype=torch.bfloat16),
    _HUGE_LAYER,
    Case("huge layer, bfloat16", (128, 1024, 512), "pair", torch.bfloat16, norm="layer"),
)
ALL_CASES = CASES | AWKWARD_CASES | PER_SAMPLE_CASES | {case.name: case for case in _MORE_CASES}

# What each pass reads and writes, in sizes of the input.
_TRAFFIC = {
    "moments": 1,
    "forward": 2,
    "gradient_sums": 2,
    "backward": 3,
    "rows_forward": 2,
    "rows_backward": 3,
    "rows_parameters": 2,
}
_ROUND_BYTES = 2**28  # of a round's inputs, which is several times any card's L2 cache
_MOST_STEPS = 64
_SECONDS = 0.15  # for each comparison


def _round(contender: Contender, case: Case, device: torch.device, steps: int) -> graphs.Work:
    """Every forward and then every backward, each on tensors of its own, as in a network."""
    layer, x, g = contender.layer.to(device), case.sample(device), case.sample(device)
    inputs, grads = ([pack(t, contender.form, case.dim) for _ in range(steps)] for t in (x, g))

    def run() -> list[Tensor]:
        leaves = [tuple(part.detach().requires_grad_() for part in parts) for parts in inputs]
        outputs = [layer(parts) if len(parts) == 2 else (layer(*parts),) for parts in leaves]
        return [
            torch.autograd.grad(y, (*parts, *layer.parameters()), grad)[0]
            for parts, y, grad in zip(leaves, outputs, grads, strict=True)
        ]

    return run


def _ours(case: Case) -> Contender:
    return contenders.ours(case, dtype=torch.promote_types(case.dtype, torch.float32))


def _real(case: Case) -> Contender:
    """On a GPU, only torch's batch norm takes float32 parameters with 16-bit input."""
    contender, is_batch_norm = contenders.real(case), case.norm == "batch"
    contender.layer.to(
        torch.promote_types(case.dtype, torch.float32) if is_batch_norm else case.dtype
    )
    return contender


def _steps_in_a_round(case: Case) -> int:
    return min(_MOST_STEPS, math.ceil(_ROUND_BYTES / (2 * case.nbytes)))


def _step_row(case: Case, device: torch.device) -> list[str]:
    steps = _steps_in_a_round(case)
    judge = contenders.Judge(case, case.sample(device), case.sample(device))
    replayed, eager = {}, {}
    for name, make in (("ours", _ours), ("real", _real)):
        judge.checked_step(make(case))
        work = _round(make(case), case, device, steps)
        graphs.warm_up(work, device)
        replayed[name] = graphs.capture(work, device)
        eager[name] = contenders.chained(partial(make, case), case.chain).step(judge.x, judge.g)
    cells = [case.name, f"{case.nbytes / 2**20:.3g}"]
    for rivals, count in ((replayed, steps), (eager, case.chain)):
        ours, real = (t.median / count for t in measure(rivals, _SECONDS, turn=0.005).values())
        cells += [f"{1e6 * ours:.1f}", f"{real / ours:.2f}x"]
    return cells


def _passes_row(case: Case, device: torch.device, copy_bandwidth: float) -> list[str]:
    steps = _steps_in_a_round(case)
    work = _round(_ours(case), case, device, steps)
    work()
    on_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        time_calls(work, 2)
    texts = []
    for event in trace.key_averages():
        if kernel := re.search(r"complexnorm::(?:cuda::)?(\w+?)(?:_kernel|$)", event.key):
            seconds = (event.device_time_total if on_gpu else event.cpu_time_total) / 2e6 / steps
            share = _TRAFFIC.get(kernel[1], 0) * case.nbytes / seconds / copy_bandwidth
            texts.append(f"{kernel[1]} {1e6 * seconds:.1f}" + (f" ({share:.0%})" if share else ""))
    if not texts:
        raise RuntimeError("the profiler saw none of our kernels")
    return [case.name, ", ".join(texts)]


def _copy_bandwidth(device: torch.device) -> float:
    source, target = torch.randn(2, _ROUND_BYTES // 4, device=device)
    return 2 * int(source.nbytes) / measure({"": lambda: target.copy_(source)}, _SECONDS)[""].median


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=ALL_CASES, default=list(ALL_CASES))
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu is a rehearsal")
    arguments = parser.parse_args()
    device, cases = arguments.device, [ALL_CASES[name] for name in arguments.cases]
    if device.type != "cuda":
        cases = [
            replace(case, shape=tuple(min(n, 8) for n in case.shape), groups=min(case.groups, 8))
            for case in cases
        ]
    torch.manual_seed(0)
    header = ["Case", "MiB", "Device, us", "Over real", "Eager, us", "Eager over real"]
    print(markdown(header, [_step_row(case, device) for case in cases]), flush=True)
    # The profiler comes last, as it may slow every later launch.
    bandwidth = _copy_bandwidth(device)
    header = ["Case", "Each kernel's us, and its share of a copy's bandwidth"]
    print("", markdown(header, [_passes_row(case, device, bandwidth) for case in cases]), sep="\n")
    card = torch.cuda.get_device_name() if device.type == "cuda" else "A rehearsal on the CPU"
    print(f"\n{card}, torch {torch.__version__}. A copy moves {bandwidth / 1e9:.0f} GB/s.")


if __name__ == "__main__":
    main()
