"""Training under DistributedDataParallel, FSDP and torch.compile follows a single process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import complexnorm as cn
from tests.support import oracle

from .ranks import own_chunk, run_ranks

CHUNKS = [(1, 5), (4, 2), (6, 0), (3, 3)]


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 8, bias=False),
        cn.ComplexBatchNorm1d(4, layout="halves", activation=nn.PReLU(4), inplace=True),
        nn.Linear(8, 6, bias=False),
        cn.ComplexBatchNorm1d(3, layout="halves", whiten=False, momentum=None),
    ).double()


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[3], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check_ten_steps(wrap):
    single = network()
    model = cn.convert_sync_batchnorm(copy.deepcopy(single))
    wrapped = wrap(model)
    optimizers = [torch.optim.SGD(m.parameters(), 0.01, momentum=0.9) for m in (single, model)]
    for step in range(10):
        x, target = torch.randn(6, 10, dtype=torch.float64).split([4, 6], 1)
        sizes = CHUNKS[step % len(CHUNKS)]
        (single(x) - target).square().sum().backward()
        error = wrapped(own_chunk(x, sizes)) - own_chunk(target, sizes)
        (dist.get_world_size() * error.square().sum()).backward()  # the wrappers take the mean
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for name, value in model.state_dict().items():
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        oracle.assert_close(value, single.state_dict()[name], torch.float64, slack=100)


def check_wrappers():
    check_ten_steps(nn.parallel.DistributedDataParallel)
    check_ten_steps(sharded)
    check_ten_steps(
        lambda model: torch.compile(nn.parallel.DistributedDataParallel(model), backend="aot_eager")
    )


@pytest.mark.integration
def test_ten_steps_on_uneven_chunks_match_one_process(tmp_path):
    run_ranks(2, check_wrappers, tmp_path)
