"""Layers that go by other names or take other forms, and what convert says of each."""

import copy
import pickle

import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.drop_ins import originals, stand_ins
from tests.drop_ins.originals import assert_matches, is_converted, randomize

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


def test_known_layer_with_renamed_buffers_is_converted():
    kind, name = RenamedBuffers, "se_dcunet"
    truth = randomize(kind(3))
    layer = pickle.loads(pickle.dumps(cn.convert(copy.deepcopy(truth))))
    assert is_converted(layer)
    originals.assert_same_function(layer, truth, name)
    layer.reset_running_stats()
    assert_matches(dict(layer.named_buffers()), dict(kind(3).named_buffers()))


@pytest.mark.parametrize(
    ("holder", "form"),
    [*((holder, "axis 1") for holder in HOLDERS), *(("named", form) for form in FORMS)],
)
def test_two_real_norms_are_converted_under_any_names_and_in_any_form(holder, form):
    truth = randomize(Split(holder, form))
    original = copy.deepcopy(truth)
    children = [module for module in original.modules() if isinstance(module, nn.BatchNorm2d)]
    layer = cn.convert(original)
    assert is_converted(layer)
    assert [m for m in layer.modules() if isinstance(m, nn.BatchNorm2d)] == children
    for training in (True, True, False):
        z, g = originals.sample().requires_grad_(), originals.sample()
        found, expected = (on_complex(m.train(training), form, z) for m in (layer, truth))
        assert_matches(found, expected)
        assert_matches(*(torch.autograd.grad(y, z, g)[0] for y in (found, expected)))
    assert_matches(layer.state_dict(), truth.state_dict())


@pytest.mark.parametrize("form", ["axis 0", "axis 1", "axis 2"])
def test_stacked_forms_keep_their_strides(form):
    z = originals.sample()
    assert cn.convert(Split("list", form))(FORMS[form][0](z.real, z.imag)).is_contiguous()


class Gained(stand_ins.Dccrn):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


def test_table_groups_equal_rows_and_ends_with_the_counts(capsys):
    model = nn.Sequential(
        stand_ins.Dccrn(6),
        nn.PReLU(),
        cn.ComplexBatchNorm(3, layout="halves"),
        *(Gained(6) for _ in range(3)),
        stand_ins.Dccrn(6),
    )
    with pytest.warns(
        UserWarning, match=r"3 and 2 more \(Gained\) .* rules=\{Gained: rule\}"
    ) as warned:
        cn.convert(model, example=(torch.randn(4, 6, 5, 5),), verbose=True)
    assert len(warned) == 1
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "Module Class Outcome",
        "0 and 1 more Dccrn converted as se_dcunet",
        "2 ComplexBatchNorm ours already",
        "3 and 2 more Gained left alone, because its output differs from that of se_dcunet",
        "To vouch for a rule of your own, pass an example and rules={Gained: rule}.",
        "In all: 2 converted, 1 ours already, 3 left alone",
    ]


def test_block_with_the_name_of_a_norm_is_no_complaint():
    class ComplexNormAct(nn.Sequential):
        pass

    model = cn.convert(ComplexNormAct(stand_ins.Dccrn(6), nn.ReLU()), strict=True)
    assert list(map(is_converted, model.modules())) == [False, True, False]


def test_model_that_ends_without_a_layer_of_ours_gets_a_warning_or_the_table(capsys):
    with pytest.warns(UserWarning, match="found no layer"):
        cn.convert(nn.BatchNorm2d(3), strict=True)
    cn.convert(nn.BatchNorm2d(3), verbose=True)
    assert "found no complex norm" in capsys.readouterr().out
