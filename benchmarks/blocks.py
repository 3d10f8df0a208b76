"""Times chains of convolution, batch norm and PReLU, and one streamed frame in ONNX Runtime."""

import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime
import torch
from torch import Tensor, nn

import complexnorm as cn

from .contenders import Contender
from .plain import Pair
from .report import describe_machine, markdown
from .timing import Step, measure, use_warm_memory


class Chain(NamedTuple):
    shape: tuple[int, ...]  # of the complex input
    widths: tuple[int, ...]
    settings: dict[str, Any]


_SQUARE = {"kernel_size": 3, "padding": 1}
_SPEECH = {"kernel_size": (5, 2), "stride": (2, 1), "padding": (2, 0)}
CHAINS = {
    "DCCRN encoder": Chain((4, 1, 256, 200), (16, 32, 64, 128), _SPEECH),
    "MRI network": Chain((1, 1, 256, 256), (32, 32, 32, 32), _SQUARE),
    "SAR classifier": Chain((32, 1, 64, 64), (16, 32, 64), _SQUARE | {"stride": 2}),
    "Small maps, many channels": Chain((2, 256, 4, 4), (256, 256, 256), _SQUARE),
    "Depthwise": Chain((8, 64, 64, 64), (64, 64, 64), _SQUARE | {"groups": 64}),
}


class _FourReal(nn.Module):
    def __init__(self, conv: nn.Conv2d, settings: dict[str, Any]) -> None:
        super().__init__()
        sizes = conv.in_channels, conv.out_channels
        self.re, self.im = (nn.Conv2d(*sizes, bias=False, **settings) for _ in range(2))
        self.re.weight.data, self.im.weight.data = (
            conv.weight.real.clone(),
            conv.weight.imag.clone(),
        )

    def forward(self, x: Pair) -> Pair:
        return self.re(x[0]) - self.im(x[1]), self.re(x[1]) + self.im(x[0])


def _contenders(chain: Chain) -> dict[str, Contender]:
    """They have the same weights. Only the convolutions and the form of the data differ."""
    models = {name: nn.Sequential() for name in ("ours", "four real", "complex")}
    for sizes in itertools.pairwise((chain.shape[1], *chain.widths)):
        theirs = nn.Conv2d(*sizes, bias=False, dtype=torch.complex64, **chain.settings)
        ours = cn.ComplexConv2d(*sizes, bias=False, **chain.settings)
        ours.load_state_dict(theirs.state_dict())
        for model, conv in zip(
            models.values(), (ours, _FourReal(theirs, chain.settings), theirs), strict=True
        ):
            model.extend([conv, cn.ComplexBatchNorm2d(sizes[1], activation=nn.PReLU())])
    return {
        name: Contender(model, "pair" if name == "four real" else "complex")
        for name, model in models.items()
    }


def _chain_row(name: str, chain: Chain) -> list[str]:
    x, rivals = tuple(torch.randn(2, *chain.shape)), _contenders(chain)
    with torch.no_grad():
        expected = rivals["complex"].layer(torch.complex(*x))
        for y in (
            rivals["ours"].layer(torch.complex(*x)),
            torch.complex(*rivals["four real"].layer(x)),
        ):
            torch.testing.assert_close(y, expected, rtol=0, atol=1e-3)
    cells = [name]
    for is_training in (True, False):
        steps: dict[str, Step] = {}
        for rival, contender in rivals.items():
            # A gradient comes back in the memory format of the output, as from a next layer.
            order = torch.channels_last if rival == "ours" else torch.contiguous_format
            g = [torch.randn(expected.shape).contiguous(memory_format=order) for _ in range(2)]
            steps[rival] = contender.step(x, g) if is_training else contender.evaluation(x)  # type: ignore[arg-type]
        ours, *others = (timing.median for timing in measure(steps, seconds=5).values())
        cells += [f"{ours / other:.2f}" for other in others]
    return cells


def _in_onnx_runtime(model: nn.Module, x: Tensor) -> Callable[[], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(
            model, (x,), path := Path(folder, "model.onnx"), input_names=["x"], verbose=False
        )
        return partial(onnxruntime.InferenceSession(path, options).run, None, {"x": x.numpy()})


def folded_frame(widths: tuple[int, ...] = (8, 16, 16, 32)) -> float:
    """The time of a folded speech encoder over the unfolded one's, for one frame of its output."""
    blocks = [
        nn.Sequential(
            cn.ComplexConv2d(*sizes, layout="halves", **_SPEECH),  # type: ignore[arg-type]
            cn.ComplexBatchNorm2d(sizes[1], layout="halves", activation=nn.PReLU()),
        )
        for sizes in itertools.pairwise((1, *widths))
    ]
    models = {"unfolded": nn.Sequential(*blocks)}
    models["unfolded"](torch.randn(4, 2, 257, 20))  # gives the norms statistics
    models["unfolded"].eval()
    models["folded"] = nn.Sequential(*(cn.fuse_conv_bn_eval(*block) for block in blocks)).eval()
    x = torch.randn(1, 2, 257, len(widths) + 1)
    steps = {name: _in_onnx_runtime(model, x) for name, model in models.items()}
    torch.testing.assert_close(steps["folded"](), steps["unfolded"](), rtol=0, atol=1e-4)
    unfolded, folded = (timing.median for timing in measure(steps).values())
    return folded / unfolded


def main() -> None:
    use_warm_memory()
    torch.manual_seed(0)
    print(describe_machine(torch.device("cpu")))
    header = [
        f"{mode} / {rival}" for mode in ("Step", "Eval") for rival in ("four real", "complex")
    ]
    print(markdown(["Our time", *header], [_chain_row(*item) for item in CHAINS.items()]))
    print(f"\nOne frame in ONNX Runtime, folded / unfolded: {folded_frame():.2f}")


if __name__ == "__main__":
    main()
