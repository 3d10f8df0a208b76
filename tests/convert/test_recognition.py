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


class EarlyComplexPyTorch(nn.Module):
    """Its mean is real, and it takes two arguments."""

    def __init__(self, channels):
        super().__init__()
        self.eps, self.momentum, self.track_running_stats = 1e-5, 0.1, True
        diagonal = torch.tensor([2**0.5, 2**0.5, 0]).repeat(channels, 1)
        self.weight = nn.Parameter(diagonal.clone())
        self.bias = nn.Parameter(torch.zeros(channels, 2))
        self.register_buffer("running_mean", torch.zeros(channels, 2))
        self.register_buffer("running_covar", diagonal)
        self.register_buffer("num_batches_tracked", torch.tensor(0))

    def forward(self, re, im):
        re, im = re.movedim(1, -1), im.movedim(1, -1)
        axes, count = tuple(range(re.ndim - 1)), re.numel() / re.size(-1)
        mean = self.running_mean
        if self.training:
            mean = torch.stack([re.mean(axes), im.mean(axes)], 1)
        re, im = re - mean[:, 0], im - mean[:, 1]
        rr, ii, ri = self.running_covar.unbind(1)
        if self.training:
            rr, ii = (part.var(dim=axes, unbiased=False) for part in (re, im))
            ri = (re * im).mean(axes)
        rr, ii = rr + self.eps, ii + self.eps
        if self.training:
            self.num_batches_tracked += 1
            unbiased = torch.stack([rr, ii, ri], 1) * count / (count - 1)
            self.running_mean = self.running_mean.lerp(mean, self.momentum)
            self.running_covar = self.running_covar.lerp(unbiased, self.momentum)
        re, im = stand_ins.whiten(re, im, rr, ri, ii)
        (rr, ii, ri), bias = self.weight.unbind(1), self.bias.unbind(1)
        y_re, y_im = rr * re + ri * im + bias[0], ri * re + ii * im + bias[1]
        return y_re.movedim(-1, 1), y_im.movedim(-1, 1)


@pytest.mark.filterwarnings("error:.*runs its own forward")
@pytest.mark.parametrize("shape", [(9, 3), (4, 3, 2, 5)])
def test_early_complexpytorch_is_converted(shape):
    truth = randomize(EarlyComplexPyTorch(3))
    layer = pickle.loads(pickle.dumps(cn.convert(copy.deepcopy(truth))))
    assert isinstance(layer, cn.ComplexNorm)
    originals.assert_same_function(layer, truth, "se_dcunet", shape)  # which is called alike
    layer.reset_parameters()
    assert_matches(layer.state_dict(), EarlyComplexPyTorch(3).state_dict())


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_native_layer_refuses_the_statistics_of_early_complexpytorch(channels):
    """The mean alone has our name and shape, and would load."""
    layer = cn.ComplexBatchNorm2d(channels, affine=False)
    statistics = {name: t + 1 for name, t in EarlyComplexPyTorch(channels).named_buffers()}
    with pytest.raises(RuntimeError, match="Load it into the original model"):
        layer.load_state_dict(statistics, strict=False)
    assert not layer.running_mean.any()


def test_refusal_says_that_only_eval_mode_differs():
    class GainedInEval(stand_ins.Dccrn):
        def forward(self, inputs):
            return super().forward(inputs) * (1 if self.training else 2)

    with pytest.raises(ValueError, match=r"its output differs from .* in eval mode"):
        cn.convert(GainedInEval(6), strict=True)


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
        "If it is an edited copy of a known norm, try it without the edit. "
        "To vouch for a rule of your own, pass an example and rules={Gained: rule}.",
        "In all: 2 converted, 1 ours already, 3 left alone",
    ]


def test_table_does_not_advise_a_rule_to_one_who_gave_it(capsys):
    example, rules = (torch.randn(4, 6, 5, 5),), {Gained: lambda _, x: x}
    with pytest.warns(UserWarning, match="Your rule is not used"):
        cn.convert(Gained(6), example=example, rules=rules, verbose=True)
    assert "rules=" not in capsys.readouterr().out


def test_block_with_the_name_of_a_norm_is_no_complaint():
    class ComplexNormAct(nn.Sequential):
        pass

    model = cn.convert(ComplexNormAct(stand_ins.Dccrn(6), nn.ReLU()), strict=True)
    assert list(map(is_converted, model.modules())) == [False, True, False]


def test_model_that_ends_without_a_layer_of_ours_gets_a_warning_or_the_table(capsys):
    with pytest.warns(UserWarning, match=r"found no layer .* none of ours\.$"):
        cn.convert(nn.BatchNorm2d(3), strict=True)
    cn.convert(nn.BatchNorm2d(3), verbose=True)
    assert "found no complex norm" in capsys.readouterr().out
