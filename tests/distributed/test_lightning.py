"""A run under Lightning, and what the manual says that its helpers do not see."""

import importlib

import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.support import oracle

pytestmark = pytest.mark.slow


@pytest.fixture
def lightning():
    return importlib.import_module("pytorch_lightning")  # here, since only test-full installs it


def test_fit_with_weight_averaging_then_update_bn(lightning, tmp_path):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.norm = cn.ComplexBatchNorm1d(3)

        def forward(self, z):
            return self.norm(z)

        def training_step(self, z, _):
            return (self(z) - z).abs().square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    data = oracle.sample((256, 3))
    loader, model = torch.utils.data.DataLoader(data, 64), cn.convert_sync_batchnorm(Model())
    before = model.training_step(data, 0)
    averaging = lightning.callbacks.StochasticWeightAveraging(0.2)
    options = {"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=10, callbacks=[averaging], **options)
    trainer.fit(model, loader)
    assert model.norm.num_batches_tracked == 1 + 10 * len(loader)  # never reset
    cn.update_bn(loader, model)
    oracle.assert_close(model.norm.running_mean, oracle.moments(data)[0])
    assert model.eval().training_step(data, 0) < before / 10


def test_sync_and_freezing_helpers_pass_our_layers_by(lightning):
    model = nn.ModuleList([cn.ComplexBatchNorm(3), nn.BatchNorm1d(3)])
    ours, real = lightning.plugins.TorchSyncBatchNorm().apply(model)
    assert (type(ours), type(real)) == (cn.ComplexBatchNorm, nn.SyncBatchNorm)
    lightning.callbacks.BaseFinetuning.freeze([ours, real], train_bn=True)
    assert (ours.weight.requires_grad, real.weight.requires_grad) == (False, True)
    lightning.callbacks.BaseFinetuning.freeze([ours, real], train_bn=False)
    assert (ours.track_running_stats, real.track_running_stats) == (True, False)
