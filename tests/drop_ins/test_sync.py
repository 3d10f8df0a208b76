"""Drop-ins on two ranks, which meet through a file."""

import copy
import pickle
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import complexnorm as cn

from .originals import (
    LAYOUTS,
    assert_matches,
    call,
    drop_in,
    original,
    randomize,
    sample,
    step,
)


def assert_pools_statistics(layer, whole, name):
    """Equal to `whole` on the joined batch, from shares of 1 and 5 samples."""
    share = slice(1, None) if dist.get_rank() else slice(1)
    z, grad_output = sample((6, 3, 2, 5)), sample((6, 3, 2, 5))
    found = step(layer, name, z[share], grad_output[share])
    expected = step(whole, name, z, grad_output)
    for key in expected:
        if key.startswith("grad/"):
            dist.all_reduce(found[key])
        else:
            expected[key] = expected[key][share]
    assert_matches(found, expected)
    assert_matches(layer.state_dict(), whole.state_dict())


def drop_ins_can_be_synchronised_and_reverted():
    for name in LAYOUTS:
        whole = randomize(drop_in(name))
        layer = cn.convert_sync_batchnorm(copy.deepcopy(whole))
        assert_pools_statistics(layer, whole, name)
        z = sample() + dist.get_rank()
        assert_matches(call(cn.revert_sync_batchnorm(layer), name, z), call(whole, name, z))


def converted_layers_can_be_synchronised():
    for name in LAYOUTS:
        whole = randomize(original(name))
        layer = cn.convert_sync_batchnorm(cn.convert(copy.deepcopy(whole), strict=True))
        assert_pools_statistics(pickle.loads(pickle.dumps(layer)), whole, name)


def revert_sync_as_lightning_does(layer):
    for name, child in layer.named_children():
        assert isinstance(child, nn.SyncBatchNorm)
        layer.add_module(name, nn.BatchNorm2d(1))


def torchs_converter_synchronises_whitening_layers():
    for name in ("se_dcunet", "complexpytorch", "speechbrain"):
        for build in (drop_in, lambda name: cn.convert(original(name), strict=True)):
            layer, whole = randomize(build(name)), original(name)
            whole.load_state_dict(layer.state_dict())
            assert_pools_statistics(nn.SyncBatchNorm.convert_sync_batchnorm(layer), whole, name)
    native, z = (
        nn.SyncBatchNorm.convert_sync_batchnorm(cn.ComplexBatchNorm2d(3)),
        sample((6, 3, 2, 5)),
    )
    share, whole = z.chunk(2)[dist.get_rank()], cn.ComplexBatchNorm2d(3)
    assert_matches(native(share), whole(z).chunk(2)[dist.get_rank()])
    revert_sync_as_lightning_does(native)
    assert_matches(native(share), whole(share))


def children_that_are_called_synchronise_themselves():
    for convert_first in (nn.SyncBatchNorm.convert_sync_batchnorm, lambda layer: layer):
        layer, whole = convert_first(drop_in("frcrn")), randomize(original("frcrn"))
        layer.load_state_dict(whole.state_dict())
        for each in (cn.convert_sync_batchnorm(layer), whole):
            each.bn_re.register_forward_hook(lambda module, input, output: 2 * output)
        assert_pools_statistics(layer, whole, "frcrn")


def pickled_synchronised_split_layer_stays_so():
    path = Path(__file__).parents[1] / "checkpoints/format2_every_name.pt"
    layer = torch.load(path, weights_only=False)["synchronised split drop-in"]["module"]
    whole = original("asteroid", momentum=None)
    whole.load_state_dict(layer.state_dict())
    assert_pools_statistics(layer, whole, "asteroid")


def on_each_rank(rank, path):
    dist.init_process_group("gloo", path.as_uri(), timedelta(seconds=120), 2, rank)
    torch.manual_seed(0)
    warnings.filterwarnings("error", "complexnorm")
    drop_ins_can_be_synchronised_and_reverted()
    converted_layers_can_be_synchronised()
    torchs_converter_synchronises_whitening_layers()
    children_that_are_called_synchronise_themselves()
    pickled_synchronised_split_layer_stays_so()
    dist.destroy_process_group()


@pytest.mark.integration
def test_drop_ins_on_two_ranks(tmp_path):
    torch.multiprocessing.spawn(on_each_rank, (tmp_path / "store",), nprocs=2)
