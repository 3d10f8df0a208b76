"""convert_sync_batchnorm and revert_sync_batchnorm change the kind of layer, and nothing else."""

import pickle

import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.support import oracle


class Doubling(cn.ComplexBatchNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def model():
    shared = cn.ComplexBatchNorm2d(3, 1e-3, None, activation=nn.PReLU(), use_global_stats=True)
    shared.bias.requires_grad_(False)
    inner = nn.Sequential(nn.BatchNorm1d(6), shared, shared).eval()
    return nn.Sequential(inner, cn.ComplexBatchNorm(3, layout="last"), shared)


def description(model):
    tensors = model.state_dict(keep_vars=True)
    modes = [module.training for module in model.modules()]
    return {name: (id(tensor), tensor.requires_grad) for name, tensor in tensors.items()}, modes


def test_round_trip_keeps_tensors_modes_settings_and_sharing():
    plain = model()
    before, text = description(plain), repr(plain)
    synced = cn.convert_sync_batchnorm(cn.convert_sync_batchnorm(plain))
    kinds = [type(layer) for layer in (synced[0][0], synced[0][1], synced[1])]
    assert kinds == [nn.SyncBatchNorm, cn.SyncComplexBatchNorm, cn.SyncComplexBatchNorm]
    assert synced[0][1] is synced[0][2] is synced[2]
    assert description(synced) == before
    assert repr(cn.revert_sync_batchnorm(pickle.loads(pickle.dumps(synced)))) == text
    reverted = cn.revert_sync_batchnorm(synced)
    assert (description(reverted), repr(reverted)) == (before, text)


def test_converted_layer_keeps_its_rank_check_and_hooks():
    plain, calls = cn.ComplexBatchNorm1d(3), []
    plain.register_forward_hook(lambda *_: calls.append(1))
    plain.register_load_state_dict_pre_hook(lambda *_: calls.append(2))
    synced, x = cn.convert_sync_batchnorm(plain), oracle.sample((4, 3))
    oracle.assert_close(synced(x), oracle.layer_output(plain, x))
    del plain
    synced.load_state_dict(synced.state_dict())
    assert calls == [1, 2]
    with pytest.raises(ValueError, match="2D or 3D"):
        synced(x[..., None, None])


def test_subclass_keeps_its_class():
    synced = cn.convert_sync_batchnorm(Doubling(3))
    assert type(synced) is Doubling


def test_layers_that_were_built_synchronised_revert_too():
    ours, real = cn.revert_sync_batchnorm(
        nn.Sequential(cn.SyncComplexBatchNorm(3), nn.SyncBatchNorm(3))
    )
    assert type(ours) is cn.ComplexBatchNorm
    assert not isinstance(real, nn.SyncBatchNorm)
    x = torch.randn(4, 3, 2, 2)
    torch.testing.assert_close(real(x), nn.BatchNorm2d(3)(x))


def test_subclass_of_torchs_layer_is_not_reverted_to_one_that_computes_less():
    class Rectified(nn.SyncBatchNorm):
        def forward(self, x):
            return super().forward(x).relu()

    with pytest.warns(UserWarning, match="Rectified"):
        assert type(cn.revert_sync_batchnorm(Rectified(3))) is Rectified


def test_subclass_of_a_real_layer_is_not_synchronised_into_one_that_computes_less():
    class Rectified(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    class SyncRectified(nn.SyncBatchNorm):
        def forward(self, x):
            return super().forward(x).relu()

    with pytest.warns(UserWarning, match="left a Rectified"):
        model = cn.convert_sync_batchnorm(nn.Sequential(Rectified(3), SyncRectified(3)))
    assert [type(layer) for layer in model] == [Rectified, SyncRectified]


def test_torchs_converter_leaves_our_layer_alone():
    norm = cn.ComplexBatchNorm(3)
    assert nn.SyncBatchNorm.convert_sync_batchnorm(norm) is norm


def test_process_group_must_be_one():
    with pytest.raises(TypeError, match="process_group"):
        cn.SyncComplexBatchNorm(3, process_group=[0, 1])
