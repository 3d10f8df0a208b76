"""Options and mistakes that the other files leave out."""

import copy
import runpy
import sys

import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.drop_ins import originals
from tests.support import oracle


@pytest.mark.parametrize("as_pair", [False, True])
def test_a_mod_relu_with_a_hook_is_called_and_gives_the_same(as_pair):
    plain = cn.ComplexBatchNorm(3, channel_dim=2, activation=cn.ModReLU(3, -0.5))
    plain.activation.bias.data *= torch.arange(3)
    hooked, seen, z = copy.deepcopy(plain), [], oracle.sample((4, 5, 3))
    hooked.activation.register_forward_hook(lambda *_: seen.append(1))
    x = (z.real, z.imag) if as_pair else z
    torch.testing.assert_close(hooked(x), plain(x))
    assert seen == [1]


def test_an_activation_of_the_users_own_is_exported():
    norm = cn.ComplexBatchNorm(2, layout="halves", activation=nn.Hardsigmoid()).eval()
    x = torch.randn(4, 4, 3)
    torch.testing.assert_close(torch.export.export(norm, (x,)).module()(x), norm(x))


def test_mod_relu_on_one_axis_checks_that_axis():
    z = oracle.sample((3,))
    with pytest.raises(ValueError, match="channel_dim must be one of"):
        cn.ModReLU(3)(z)
    plain = cn.for_inference(cn.ModReLU(3, -0.5, channel_dim=0))
    torch.testing.assert_close(plain(z), cn.ModReLU(3, -0.5, channel_dim=0)(z))
    with pytest.raises(ValueError, match="3 complex channels"):
        plain(z[:1])


def test_a_child_can_be_added_to_a_batch_norm():
    norm = cn.ComplexBatchNorm(2)
    norm.add_module("observer", nn.Identity())
    assert [name for name, _ in norm.named_children()] == ["observer"]


def test_a_converter_may_assign_the_synchronised_layer():
    def convert_to_sync(layer):
        for name, _ in layer.named_children():
            setattr(layer, name, nn.SyncBatchNorm(1))

    norm = cn.ComplexBatchNorm(2)
    convert_to_sync(norm)
    handle = norm._sync
    convert_to_sync(norm)
    assert handle is not None
    assert norm._sync is handle  # a second pass keeps the group
    assert not list(norm.children())


def test_update_bn_moves_both_parts_of_a_pair():
    norm, z = cn.ComplexBatchNorm(2), oracle.sample((8, 2))
    cn.update_bn([[(z.real, z.imag)]], norm, device="cpu")
    oracle.assert_close(norm.running_mean, oracle.moments(z)[0])


def test_a_split_drop_in_warns_of_a_child_that_it_cannot_synchronise():
    layer = cn.compat.drop_in("frcrn", 3)
    layer.bn_re = type("Own", (nn.BatchNorm2d,), {})(3)
    with pytest.warns(UserWarning, match="left a Own as it is"):
        cn.convert_sync_batchnorm(layer)
    with pytest.raises(ValueError, match="at least 2D"):
        layer.bn_im(torch.ones(3))


def test_a_split_drop_in_follows_a_patch_of_its_childrens_own_class(monkeypatch):
    layer, x = cn.compat.drop_in("frcrn", 3), torch.randn(4, 3, 2, 5, 2)
    monkeypatch.setattr(type(layer.bn_re), "forward", lambda self, x: 2 * x, raising=False)
    assert torch.equal(layer(x), 2 * x)


def test_an_expanded_input_gives_what_its_copy_does():
    layer = originals.drop_in("dccrn").eval()
    x = torch.randn(1, 6, 2, 5).expand(4, -1, -1, -1)
    assert torch.equal(layer(x), layer(x.contiguous()))


def test_the_public_op_refuses_an_axis_that_is_not_there_while_tracing():
    z = torch.empty(4, 2, dtype=torch.complex64, device="meta")
    with pytest.raises(ValueError, match="channel_dim must be one of"):
        torch.ops.complexnorm.batch_norm([z], *[None] * 6, 1e-5, True, 0, 0, 2)


def run_main(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["complexnorm", *arguments])
    monkeypatch.delitem(sys.modules, "complexnorm.__main__", raising=False)
    with pytest.raises(SystemExit) as stop:
        runpy.run_module("complexnorm", run_name="__main__")
    return stop.value.code


def test_the_self_check_passes(monkeypatch, capsys):
    assert run_main(monkeypatch) == 0
    assert "self-check on cpu: ok" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "words"), [(lambda x, *_, **__: 2 * x, "exceed"), (None, "TypeError")]
)
def test_the_self_check_fails_on_a_wrong_result_or_an_error(fault, words, monkeypatch, capsys):
    monkeypatch.setattr(cn.ops, "complex_batch_norm", fault)
    assert run_main(monkeypatch) == 1
    assert words in capsys.readouterr().out


def test_build_names_the_binaries_that_are_there(monkeypatch, capsys):
    monkeypatch.setenv("COMPLEXNORM_CUDA", "0")
    assert run_main(monkeypatch, "build") == 0
    assert "_cpu" in capsys.readouterr().out.splitlines()[0]
