"""Python allocates the float64 tables that the kernels fill, so both must agree on their widths."""

import pytest
import torch

import complexnorm as cn
from complexnorm._core import call as described
from complexnorm._core.call import Gradients
from complexnorm._kernels import launch, loader
from tests.support import binding, oracle

SHAPE = (4, 3, 5)


def fill_moments(z, table):
    loader.binary_for(z).reduce_moments(binding.call(z), table)


def fill_statistics(z, table):
    call = binding.call(z)
    call.statistics = table
    binding.forward(call, torch.empty_like(z))


def fill_row_statistics(z, table):
    call = cn.ComplexLayerNorm(5, device=z.device)._describe((z[0],), 0, 1)
    call.statistics = table
    binding.forward(call, torch.empty_like(z[0]))


def fill_sums(z, table):
    launch.forward(call := binding.call(z))
    binding.backward(call, z.flip(0), Gradients(), own_sums=table)


@pytest.mark.parametrize(
    ("fill", "width"),
    [
        (fill_moments, described.MOMENTS_WIDTH),
        (fill_statistics, described.STATISTICS_WIDTH),
        (fill_row_statistics, described.ROW_STATISTICS_WIDTH),
        (fill_sums, described.AFFINE_GRADIENTS_WIDTH),
    ],
)
def test_kernels_fill_a_table_of_that_width_and_refuse_another(fill, width, device):
    z = oracle.sample(SHAPE, device)
    fill(z, table := torch.full((3, width), torch.nan, dtype=torch.float64, device=device))
    assert table.isfinite().all()
    with pytest.raises(ValueError, match=rf"have shape \(3, {width}\)"):
        fill(z, table.new_empty(3, width + 1))
