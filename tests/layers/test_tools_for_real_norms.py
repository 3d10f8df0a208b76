"""What tools do to our layers when they look for torch's norms by class or by name."""

import pickle

import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.support import oracle

WITH_MATRICES = {
    "batch": lambda: cn.ComplexBatchNorm(4),
    "group": lambda: cn.ComplexGroupNorm(2, 4),
    "instance": lambda: cn.ComplexInstanceNorm(4, affine=True),
    "layer": lambda: cn.ComplexLayerNorm(6),
}
Z = oracle.sample((8, 4, 6))


@pytest.mark.parametrize("name", WITH_MATRICES)
@pytest.mark.parametrize("spread", [0, 0.02])
def test_weights_filled_like_real_gains_are_refused_until_they_are_reset(name, spread):
    norm = WITH_MATRICES[name]()
    nn.init.normal_(norm.weight, 1, spread)
    for _ in range(2):
        with pytest.raises(ValueError, match="reset_parameters"):
            norm(Z)
    norm.reset_parameters()
    assert torch.equal(norm(Z), WITH_MATRICES[name]()(Z))


def test_weights_that_are_zero_loaded_or_trained_are_not_judged():
    zero, loaded, trained = (cn.ComplexBatchNorm(4) for _ in range(3))
    nn.init.zeros_(zero.weight)
    assert not zero(Z).any()
    trained(Z)
    nn.init.ones_(trained.weight)
    loaded.load_state_dict(trained.state_dict())
    for norm in (loaded, trained, pickle.loads(pickle.dumps(trained))):
        torch.testing.assert_close(norm(Z).real, norm(Z).imag)


def test_the_hooks_of_opacus_are_refused_by_batch_norms_alone():
    def hook(*_):
        pass

    hook.__module__ = "opacus.grad_sample.grad_sample_module"
    cn.ComplexGroupNorm(2, 4).register_forward_hook(hook)
    split = cn.compat.drop_in("frcrn", 4)
    for norm in (cn.ComplexBatchNorm(4), cn.compat.drop_in("dccrn", 4), split.bn_re):
        with pytest.raises(ValueError, match="mixes the samples"):
            norm.register_forward_hook(hook)


def test_torchs_converter_leaves_no_trace_in_the_modules_or_the_state():
    norm = cn.ComplexBatchNorm(4)
    assert nn.SyncBatchNorm.convert_sync_batchnorm(norm) is norm
    assert list(norm.modules()) == [norm]
    assert not list(norm.named_children())
    assert list(norm.state_dict()) == list(cn.ComplexBatchNorm(4).state_dict())
    assert torch.equal(norm(Z), cn.ComplexBatchNorm(4)(Z))
