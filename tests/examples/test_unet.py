"""The demo's network is complex-valued, and spends no memory on needless copies."""

import pytest
import torch
from torch.nn import functional as F

from unet import HOP, PADDING, STRIDE, ComplexConv, ComplexUNet, fused_norm, istft, stft


@pytest.mark.parametrize("transposed", [False, True])
def test_block_convolution_is_the_complex_one(transposed):
    torch.manual_seed(0)
    conv = ComplexConv(3, 4, transposed=transposed).double()
    x = torch.randn(2, 3, 9, 5, dtype=torch.complex128)
    weight = torch.complex(*conv.weight)
    if transposed:
        y = F.conv_transpose2d(x, weight.transpose(0, 1), stride=STRIDE, padding=PADDING)
    else:
        y = F.conv2d(x, weight, stride=STRIDE, padding=PADDING)
    torch.testing.assert_close(conv(torch.cat([x.real, x.imag], 1)), torch.cat([y.real, y.imag], 1))


@pytest.mark.parametrize("length", [8 * HOP - 1, 8 * HOP, 8 * HOP + 1])
def test_masking_ends_without_a_click_at_any_length(length):
    torch.manual_seed(0)
    wave = torch.randn(length)
    spectra = stft(wave)
    torch.testing.assert_close(istft(spectra, length), wave)
    assert istft(spectra * torch.rand(spectra.shape), length).abs().max() < wave.abs().max()


def test_backward_keeps_one_feature_map_per_norm():
    outputs, saved = [], []

    def watched_norm(channels):
        norm = fused_norm(channels)
        norm.register_forward_hook(lambda _, inputs, output: outputs.append(output))
        return norm

    def pack(tensor):
        saved.append(tensor.detach())
        return saved[-1]

    model = ComplexUNet(watched_norm, widths=(4, 4, 8))
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(torch.randn(3, 9 * HOP))

    # Batches of 3 with more channels than the spectrogram's two.
    maps = [x for x in saved if x.ndim >= 4 and len(x) == 3 and x.shape[1] > 2]
    assert {x.data_ptr() for x in maps} == {x.data_ptr() for x in outputs}
