"""Every synchronised layer keeps the statistics of a single process under both kinds of FSDP."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Shard, distribute_tensor

import complexnorm as cn
from tests.drop_ins.originals import assert_matches, sample
from tests.support.every_layer import NAMES, OnComplex

from .ranks import own_chunk, run_ranks

# FSDP shards no complex parameter.
SHARDABLE = [name for name in NAMES if name != "torchcvnn"]


def check_statistics(name, wrapped, model, single, tolerance=2e-5):
    for _ in range(20):
        z = sample((6, 3, 2, 5)) + 10
        single(z)
        wrapped(own_chunk(z, [2, 4])).abs().sum().backward()
    for found, expected in zip(model.buffers(), single.buffers(), strict=True):
        assert_matches({name: found}, {name: expected}, tolerance)


def check_fsdp2_from_the_meta_device():
    mesh = init_device_mesh("cpu", (2,))
    for name in SHARDABLE:
        with torch.device("meta"):
            model = cn.convert_sync_batchnorm(OnComplex(name))
        fully_shard(model, mesh=mesh).to_empty(device="cpu")
        model.layer.reset_parameters()
        single = OnComplex(name)
        for (key, found), expected in zip(
            model.named_parameters(), single.parameters(), strict=True
        ):
            if not key.endswith("Wri"):  # which is random
                torch.testing.assert_close(found.full_tensor(), expected.detach())
        torch.manual_seed(0)
        check_statistics(name, model, model, cn.revert_sync_batchnorm(single))


def check_fsdp1_with_bfloat16_buffers():
    for name in SHARDABLE:
        model = cn.convert_sync_batchnorm(OnComplex(name, momentum=0.01))
        single = cn.revert_sync_batchnorm(OnComplex(name, momentum=0.01))
        for buffer in single.buffers():  # FSDP rounds the initial values, once
            if buffer.is_floating_point():
                buffer.copy_(buffer.bfloat16())
        wrapped = FullyShardedDataParallel(
            model,
            # FSDP finds no tensors in a Cplx, so it cannot wrap a layer that returns one.
            auto_wrap_policy=ModuleWrapPolicy([] if name == "cplxmodule" else [cn.ComplexNorm]),
            mixed_precision=MixedPrecision(buffer_dtype=torch.bfloat16),
            device_id=torch.device("cpu"),
        )
        torch.manual_seed(0)
        check_statistics(name, wrapped, model, single)


def check_dtensor_input_is_refused_with_advice():
    x = distribute_tensor(torch.randn(4, 6), init_device_mesh("cpu", (2,)), [Shard(0)])
    for layer in (cn.ComplexBatchNorm(3, layout="halves"), cn.compat.drop_in("dccrn", 6)):
        with pytest.raises(TypeError, match=r"DTensor.*to_local\(\).*convert_sync_batchnorm"):
            layer(x)


def check_everything():
    check_fsdp2_from_the_meta_device()
    check_fsdp1_with_bfloat16_buffers()
    check_dtensor_input_is_refused_with_advice()


@pytest.mark.integration
def test_two_ranks(tmp_path):
    run_ranks(2, check_everything, tmp_path)
