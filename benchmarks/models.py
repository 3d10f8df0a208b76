"""Whole models from other libraries' layers, each with a batch."""

import itertools
from collections.abc import Callable

import complextorch.models
import torch
import torchcvnn.nn
from torch import Tensor, nn

COMPLEX = torch.complex64


def _double_conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    def block(inputs: int, stride: int) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False, dtype=COMPLEX)
        return [conv, torchcvnn.nn.BatchNorm2d(outputs), torchcvnn.nn.modReLU()]

    return nn.Sequential(*block(inputs, stride), *block(outputs, 1))


class UNet(nn.Module):
    """Two blocks of convolution, batch norm and modReLU at each level, on the way down and up."""

    def __init__(self, channels: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        steps = list(itertools.pairwise(widths))
        self.first = _double_conv(channels, widths[0])
        self.down = nn.ModuleList(_double_conv(a, b, stride=2) for a, b in steps)
        self.up = nn.ModuleList(_double_conv(a + b, a) for a, b in reversed(steps))
        self.last = nn.Conv2d(widths[0], channels, 1, dtype=COMPLEX)

    def forward(self, z: Tensor) -> Tensor:
        levels = [self.first(z)]
        for down in self.down:
            levels.append(down(levels[-1]))
        z = levels.pop()
        for up in self.up:
            z = up(
                torch.cat((levels.pop(), z.repeat_interleave(2, -1).repeat_interleave(2, -2)), 1)
            )
        return self.last(z)  # type: ignore[no-any-return]


def unet() -> tuple[nn.Module, Tensor]:
    return UNet(3, (16, 32, 64)), torch.randn(2, 3, 64, 64, dtype=COMPLEX)


def torchcvnn_vit() -> tuple[nn.Module, Tensor]:
    model = torchcvnn.nn.ViT(nn.Identity(), 3, 8, 128, 512, norm_layer=torchcvnn.nn.RMSNorm)
    return model, torch.randn(8, 64, 128, dtype=COMPLEX)


def complextorch_vit() -> tuple[nn.Module, Tensor]:
    model = complextorch.models.ViT(64, 8, num_classes=10, dim=192, depth=3, heads=3, mlp_dim=768)
    return model, torch.randn(4, 1, 64, 64, dtype=COMPLEX)


def dcunet() -> tuple[nn.Module, Tensor]:
    from asteroid.models import DCUNet

    return DCUNet("DCUNet-10", fix_length_mode="pad"), torch.randn(2, 1, 16_000)


MODELS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "U-Net of torchcvnn's layers": unet,
    "torchcvnn's ViT": torchcvnn_vit,
    "complextorch's ViT": complextorch_vit,
    "asteroid's DCUNet-10": dcunet,
}
