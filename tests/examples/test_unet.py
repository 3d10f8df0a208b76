"""The demo's network ends without a click, and spends no memory on needless copies."""

import pytest
import torch

from unet import HOP, ComplexUNet, fused_norm, istft, stft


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
