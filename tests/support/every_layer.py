"""Every native layer and drop-in, in a model that takes and returns complex (N, 3, H, W)."""

import pytest
from torch import nn

import complexnorm as cn
from tests.drop_ins import originals

NATIVE = {
    "native": lambda **options: cn.ComplexBatchNorm2d(3, **options),
    "native split": lambda **options: cn.ComplexBatchNorm(3, whiten=False, **options),
    "native sync": lambda **options: cn.SyncComplexBatchNorm(3, **options),
}
NAMES = [*NATIVE, *originals.ORIGINALS]
every_layer = pytest.mark.parametrize("name", NAMES)


class OnComplex(nn.Module):
    def __init__(self, name, **options):
        super().__init__()
        options = {"track_running_stats": True, **options}
        self.name = name
        self.layer = (
            NATIVE[name](**options) if name in NATIVE else originals.drop_in(name, **options)
        )

    def forward(self, z):
        return self.layer(z) if self.name in NATIVE else originals.call(self.layer, self.name, z)
