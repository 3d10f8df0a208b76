"""Recomputing stays on under DDP and FSDP, and for synchronised layers."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import complexnorm as cn
from benchmarks.allocations import alive_after
from tests.convert.networks import recomputing_norms
from tests.recompute.models import Net, assert_equal, batch, conv, loss_of, norm

from .ranks import run_ranks


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model


def fsdp1(model):
    policy = ModuleWrapPolicy([nn.Sequential])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))


def synchronised(model):
    return DistributedDataParallel(cn.convert_sync_batchnorm(model))


def check_wrapper(wrap):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(conv(), norm(), nn.PReLU(8)) for _ in range(3)))
    torch.manual_seed(dist.get_rank())
    x, results, sizes = torch.randn(2, 8, 64, 80), [], []
    for example in ((x,), None):
        wrapped = wrap(cn.convert(copy.deepcopy(model), example=example))
        loss_of(wrapped(x)).backward()
        results.append([getattr(p.grad, "_local_tensor", p.grad) for p in wrapped.parameters()])
        sizes.append(alive_after(wrapped, x))
    assert_equal(*results)
    assert sizes[0] < sizes[1] - 1.9 * x.nbytes, (wrap, sizes)


def check_collective_counts_as_a_write():
    def middle(y):
        dist.broadcast(y.detach(), 0)
        return F.relu(y)

    torch.manual_seed(0)  # so the write changes no value
    model = cn.convert(Net(middle), example=(batch(),))
    assert recomputing_norms(model) == [model.next_norm]


def check_everything():
    for wrap in (fsdp2, fsdp1, synchronised):
        check_wrapper(wrap)
    check_collective_counts_as_a_write()


@pytest.mark.integration
def test_two_ranks(tmp_path):
    run_ranks(2, check_everything, tmp_path)
