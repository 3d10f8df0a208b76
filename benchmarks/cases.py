"""The shapes and formats that are measured."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .plain import Pair


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]  # complex
    form: str = "complex"  # what our layer gets: "complex", "pair" or "halves"
    dtype: torch.dtype = torch.float32  # of each part
    channels_last: bool = False
    # Small cases are timed per layer in a chain, as a network pays for autograd's start only once.
    chain: int = 1
    norm: str = "batch"  # or "group", "layer" or "rms"
    groups: int = 1  # of a group norm; one for each channel makes it an instance norm

    @property
    def dim(self) -> int:
        """The axis that has the parameters."""
        return -1 if self.norm in ("layer", "rms") else 1

    @property
    def channels(self) -> int:
        return self.shape[self.dim]

    @property
    def nbytes(self) -> int:
        return 2 * math.prod(self.shape) * self.dtype.itemsize

    def sample(self, device: torch.device) -> Pair:
        """Correlated parts with a mean, so that a layer which does not whiten fails the check."""
        re, noise = torch.randn(2, *self.shape, device=device)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        im = 0.5 * re + noise - 0.2
        return re.to(self.dtype, memory_format=layout), im.to(self.dtype, memory_format=layout)


def pack(parts: Pair, form: str, dim: int = 1) -> tuple[Tensor, ...]:
    """New tensors in `form`, with the memory format of the parts."""
    if form == "pair":
        return tuple(part.clone() for part in parts)
    return (torch.complex(*parts) if form == "complex" else torch.cat(parts, dim),)


def unpack(tensors: tuple[Tensor, ...], dim: int = 1) -> Tensor:
    """Any form as float64 halves."""
    if tensors[0].is_complex():
        tensors = (tensors[0].real, tensors[0].imag)
    return torch.cat(tensors, dim).detach().double()


TINY = Case("tiny", (2, 16, 8, 8), chain=10)  # the cost of a call
FRAME = Case("frame", (1, 64, 33, 1), chain=10)  # one frame of streaming speech
SMALL = Case("small", (4, 64, 65, 17))  # DCUNet-10, middle
MEDIUM = Case("medium", (4, 32, 257, 65))  # DCUNet-10, first layer
_BFLOAT16 = replace(MEDIUM, name="medium, bfloat16", form="halves", dtype=torch.bfloat16)
_CASES = (
    TINY,
    FRAME,
    Case("head", (64, 512), chain=10),  # a classifier's head
    Case("deep", (8, 256, 4, 3), chain=10),  # a bottleneck with many channels
    SMALL,
    Case("narrow", (64, 64, 3, 12)),  # DCUNet-16, bottleneck
    Case("one channel", (8, 1, 640, 368)),  # an MRI slice
    MEDIUM,
    Case("large", (12, 16, 128, 644)),  # DCCRN, first layer
    Case("dense", (4096, 512)),  # after a linear layer
    replace(MEDIUM, name="medium, pair", form="pair"),
    replace(MEDIUM, name="medium, halves", form="halves"),
    replace(SMALL, name="small, channels last", channels_last=True),
    replace(MEDIUM, name="medium, channels last", channels_last=True),
    _BFLOAT16,
    replace(MEDIUM, name="medium, float16", form="halves", dtype=torch.float16),
    replace(_BFLOAT16, name="medium, bfloat16, channels last", channels_last=True),
)
CASES = {case.name: case for case in _CASES}

_GROUP = Case("group", (4, 64, 65, 65), norm="group", groups=8)  # a U-Net
_PER_SAMPLE = (
    Case("instance", (2, 32, 321, 201), norm="group", groups=32),  # D2Former
    _GROUP,
    replace(_GROUP, name="group, channels last", channels_last=True),
    Case("layer", (16, 256, 512), norm="layer"),  # a transformer
    Case("short rows", (202, 321, 32), norm="layer"),  # D2Former's layer norm
    Case("rms", (4, 256, 1536), norm="rms"),  # iFairy
)
PER_SAMPLE_CASES = {case.name: case for case in _PER_SAMPLE}

# Shapes near those, on which a kernel that was fitted to round numbers would lose.
_AWKWARD = (
    Case("45 channels", (4, 45, 129, 33)),
    Case("45 channels last", (4, 45, 129, 33), channels_last=True),
    Case("90 channels last", (4, 90, 65, 17), channels_last=True),
    Case("odd head", (50, 450), chain=10),
    Case("odd deep", (8, 90, 5, 3), chain=10),
)
AWKWARD_CASES = {case.name: case for case in _AWKWARD}
