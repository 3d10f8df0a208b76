"""Memory of one training step of the demo's U-Net, with each choice of norm and activation."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import complexnorm as cn
from examples.unet import ComplexUNet, fused_norm

from . import contenders
from .contenders import Contender, OnHalves
from .plain import PlainComplexBatchNorm
from .report import markdown

WAVES = (8, 32_000)  # two seconds each at 16 kHz

NormFactory = Callable[[int], nn.Module]


def _then_activation(norm: NormFactory) -> NormFactory:
    return lambda channels: nn.Sequential(norm(channels), nn.LeakyReLU())


def _library(name: str) -> NormFactory:
    return lambda channels: OnHalves(contenders.library(name, channels, rank=4))


NORMS: dict[str, NormFactory] = {
    "ours, fused and in place": fused_norm,
    "ours, fused": lambda c: cn.ComplexBatchNorm2d(c, layout="halves", activation=nn.LeakyReLU()),
    "ours, then LeakyReLU": _then_activation(lambda c: cn.ComplexBatchNorm2d(c, layout="halves")),
    "plain": _then_activation(lambda c: OnHalves(Contender(PlainComplexBatchNorm(c), "pair"))),
    **{name: _then_activation(_library(name)) for name in contenders.LIBRARIES},
}


class _PeakOfLiveTensors(TorchDispatchMode):
    """Follows every storage that an op creates. What an op frees before it returns is not seen."""

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if (
                isinstance(tensor, Tensor)
                and id(storage := tensor.untyped_storage()) not in self.live
            ):
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def _saved_and_peak(norm: NormFactory) -> tuple[int, int]:
    model, waves = ComplexUNet(norm), torch.randn(WAVES)
    saved: dict[int, int] = {}

    def record(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with _PeakOfLiveTensors() as tensors:
        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            output = model(waves)
        output.square().mean().backward()
    return sum(saved.values()), tensors.peak


def measure_memory() -> dict[str, tuple[int, int]]:
    """Bytes saved for backward, and the peak of live tensors."""
    return {name: _saved_and_peak(norm) for name, norm in NORMS.items()}


def memory_table(results: dict[str, tuple[int, int]]) -> str:
    rows = [(name, *(f"{size / 2**20:.1f}" for size in sizes)) for name, sizes in results.items()]
    return markdown(["Norm", "Saved for backward, MiB", "Peak, MiB"], rows)


if __name__ == "__main__":
    print(memory_table(measure_memory()))
