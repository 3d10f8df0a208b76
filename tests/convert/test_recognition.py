"""Layers that go by other names or take other forms, and what convert says of each."""

import copy
import logging
import pickle

import pytest
import torch
from complexPyTorch import complexLayers
from torch import nn

import complexnorm as cn
from tests.drop_ins import originals, stand_ins
from tests.drop_ins.originals import assert_matches, is_drop_in, randomize

from .split_layers import FORMS, HOLDERS, Split, on_complex


class RenamedBuffers(stand_ins.SeDcunet):
    means, covariances = ("mean_re", "mean_im"), ("var_re", "covar", "var_im")

    def __init__(self, channels):
        nn.Module.__init__(self)
        known = stand_ins.SeDcunet(channels)
        self.eps, self.momentum, self.track_running_stats = 1e-5, 0.1, True
        self._parameters = known._parameters
        names = (*self.means, *self.covariances, "num_batches_tracked")
        self._buffers = dict(zip(names, known.buffers(), strict=True))


class RenamedCovariance(complexLayers.ComplexBatchNorm2d):
    running_covar = property(lambda self: self.cov, lambda self, value: setattr(self, "cov", value))

    def register_buffer(self, name, tensor, persistent=True):
        super().register_buffer("cov" if name == "running_covar" else name, tensor, persistent)


@pytest.mark.parametrize(
    ("kind", "name"), [(RenamedBuffers, "se_dcunet"), (RenamedCovariance, "complexpytorch")]
)
def test_known_layer_with_renamed_buffers_is_swapped(kind, name):
    truth = randomize(kind(3))
    layer = pickle.loads(pickle.dumps(cn.convert(copy.deepcopy(truth))))
    assert is_drop_in(layer)
    originals.assert_same_function(layer, truth, name)
    layer.reset_running_stats()
    assert_matches(dict(layer.named_buffers()), dict(kind(3).named_buffers()))


@pytest.mark.parametrize(
    ("holder", "form"),
    [*((holder, "axis 1") for holder in HOLDERS), *(("attributes", form) for form in FORMS)],
)
def test_two_real_norms_are_swapped_under_any_names_and_in_any_form(holder, form):
    truth = randomize(Split(holder, form))
    original = copy.deepcopy(truth)
    children = [module for module in original.modules() if isinstance(module, nn.BatchNorm2d)]
    layer = cn.convert(original)
    assert is_drop_in(layer)
    assert [m for m in layer.modules() if isinstance(m, nn.BatchNorm2d)] == children
    for training in (True, True, False):
        z, g = originals.sample().requires_grad_(), originals.sample()
        found, expected = (on_complex(m.train(training), form, z) for m in (layer, truth))
        assert_matches(found, expected)
        assert_matches(*(torch.autograd.grad(y, z, g)[0] for y in (found, expected)))
    assert_matches(layer.state_dict(), truth.state_dict())


@pytest.mark.parametrize("form", ["axis 0", "axis 1", "axis 2", "batch halves"])
def test_other_forms_keep_their_strides_and_recompute(form, replays):
    truth = nn.Sequential(randomize(Split("list", form)), nn.ReLU())
    z = originals.sample((4, 3, 20, 20))
    x = FORMS[form][0](z.real, z.imag)
    model = cn.convert(copy.deepcopy(truth), example=(x,))
    assert model(x).is_contiguous()
    assert_matches(model(x), truth(x))
    model(model(x).square()).sum().backward()
    assert len(replays) == 1


def test_table_says_what_became_of_each_layer(capsys):
    hooked = stand_ins.Dccrn(6)
    hooked.register_forward_hook(lambda *_: None)
    model = nn.Sequential(
        stand_ins.Dccrn(6),
        nn.PReLU(),
        cn.ComplexBatchNorm(3, layout="halves", inplace=True),
        nn.Tanh(),
        hooked,
        nn.Sequential(nn.BatchNorm2d(6), nn.BatchNorm2d(6)),
    )
    with pytest.warns(UserWarning, match="hooks") as warned:
        cn.convert(model, example=(torch.randn(4, 6, 5, 5),), verbose=True)
    header, *rows = (" ".join(line.split()) for line in capsys.readouterr().out.splitlines())
    assert len(warned) == 1
    assert header == "Layer Taken for Outcome"
    assert rows[:3] == [
        "0 (Dccrn) dccrn swapped; recomputes, but that gains nothing on the example",
        "2 (ComplexBatchNorm) complexnorm ours already; does not recompute, because it works in "
        "place",
        "4 (Dccrn) se_dcunet? left alone, because its hooks would be lost. Nearest: "
        "ComplexBatchNorm, which was not compared with it",
    ]
    assert rows[3].startswith("5 (Sequential) two real norms? left alone, because")
    assert rows[4:] == ["In all: 1 swapped, 1 ours already, 2 left alone"]


def test_newly_recognised_look_alike_passes_strict_and_is_logged(caplog):
    model = nn.ModuleDict({"pair": nn.ModuleList([nn.BatchNorm2d(3), nn.BatchNorm2d(3)])})
    model["ours"] = cn.ComplexBatchNorm(3)
    with caplog.at_level(logging.INFO, "complexnorm"):
        cn.convert(model, strict=True)
    assert caplog.messages[0].startswith(
        "pair (ModuleList) is left alone, because it is a container"
    )


def test_model_that_ends_without_a_layer_of_ours_gets_a_warning_or_the_table(capsys):
    with pytest.warns(UserWarning, match="found no layer"):
        cn.convert(nn.BatchNorm2d(3), strict=True)
    cn.convert(nn.BatchNorm2d(3), verbose=True)
    assert "found no complex norm" in capsys.readouterr().out
