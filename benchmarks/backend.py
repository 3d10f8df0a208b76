"""Races the plain-PyTorch backend and the textbook layer. Set COMPLEXNORM_BACKEND=reference."""

import json
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import complexnorm as cn

from . import contenders
from .cases import CASES, Case
from .report import markdown
from .timing import Step, measure

NAMES = ("tiny", "small", "medium", "medium, channels last", "dense")


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "complexnorm":  # a mode sees the running update as one op
            with self:
                key = torch._C.DispatchKey.CompositeExplicitAutograd
                return func._op_dk(key, *args, **(kwargs or {}))
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


def operations(step: Step) -> list[Any]:
    """Those that do work, which views do not."""
    with _Recorder() as recorder:
        step()
    return [op for op in recorder.ops if not op.is_view]


def saved_bytes(step: Step) -> int:
    """What backward keeps alive, apart from the parameters."""
    sizes: dict[int, int] = {}

    def record(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        step()
    return sum(sizes.values())


def _measure(case: Case) -> dict[str, float]:
    cpu = torch.device("cpu")
    x, g = case.sample(cpu), case.sample(cpu)
    step = contenders.Judge(case, x, g).checked_step(contenders.ours(case))
    rivals = {"ours": contenders.ours, "plain": contenders.plain}
    steps = {
        name: contenders.chained(partial(make, case), case.chain).step(x, g)
        for name, make in rivals.items()
    }
    timings = measure(steps, seconds=4)
    return {
        "Over plain": timings["plain"].median / timings["ours"].median,
        "Saved / input": saved_bytes(step) / case.nbytes,
        "Ops": len(operations(step)),
    }


def table(results: dict[str, dict[str, float]]) -> str:
    rows = [(name, *(f"{value:.3g}" for value in row.values())) for name, row in results.items()]
    return markdown(["Plain-PyTorch backend", *next(iter(results.values()))], rows)


if __name__ == "__main__":
    if cn.build_info()["cpu_isa"] is not None:
        raise SystemExit(__doc__)
    print(json.dumps({name: _measure(CASES[name]) for name in NAMES}))
