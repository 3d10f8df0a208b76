"""Layers and settings reach the workers of a DataLoader."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import complexnorm as cn


class Normalising(Dataset):
    def __init__(self, norm, x):
        self.norm, self.x = norm, x

    def __len__(self):
        return 1

    def __getitem__(self, index):
        with torch.no_grad():
            y = self.norm(self.x.clone())
        return y, repr(self.norm), cn.scratch.stats()["limit"], str(cn.build_info())


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_worker_computes_what_its_parent_does(method):
    check_a_worker_computes_what_its_parent_does(method)


def check_a_worker_computes_what_its_parent_does(method):
    norm = cn.ComplexBatchNorm1d(
        3, eps=0.1, momentum=None, layout="last", activation=nn.PReLU(3, 0.5), inplace=True
    )
    norm(4 * torch.randn(50, 3, 2) + 1)
    cn.scratch.set_limit("1 MiB")
    data = Normalising(norm.eval(), torch.randn(8, 3, 2))
    y, *facts = data[0]
    loader = DataLoader(
        data, batch_size=None, num_workers=1, multiprocessing_context=method, timeout=120
    )
    [(worker_y, *worker_facts)] = loader
    assert torch.equal(worker_y, y)
    assert worker_facts == facts
