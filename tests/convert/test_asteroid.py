"""asteroid's own models, converted in the middle of training."""

import copy
from unittest import mock

import pytest
import torch

import complexnorm as cn
from tests.drop_ins.originals import assert_matches

pytestmark = pytest.mark.slow


def build(architecture):
    from asteroid.masknn import recurrent  # installed for the slow tests only
    from asteroid.models import DCCRNet, DCUNet

    if architecture == "DCUNet-10":
        return DCUNet(architecture, fix_length_mode="pad")
    # asteroid gives its LSTM a NumPy integer, which torch no longer takes.
    rnn = recurrent.DCCRMaskNetRNN
    with mock.patch.object(recurrent, "DCCRMaskNetRNN", lambda size: rnn(int(size))):
        return DCCRNet(architecture)


def batch():
    """Tones, and the same with noise."""
    clean = torch.sin(torch.rand(2, 1, 1) * torch.arange(6000)) * 0.3
    return clean + 0.1 * torch.randn_like(clean), clean


@pytest.mark.parametrize(("architecture", "norms"), [("DCUNet-10", 9), ("DCCRN-CL", 11)])
def test_converted_model_follows_the_loss_curve_and_shares_checkpoints(architecture, norms):
    truth = build(architecture)
    model = copy.deepcopy(truth)
    optimisers = {m: torch.optim.SGD(m.parameters(), 0.02, momentum=0.9) for m in (model, truth)}
    curves = {model: [], truth: []}
    noisy, clean = batch()
    for k in range(12):
        if k == 4:
            cn.convert(model, strict=True, example=(noisy,))
        for net, optimiser in optimisers.items():
            optimiser.zero_grad()
            loss = (net(noisy) - clean).square().mean()
            loss.backward()
            optimiser.step()
            curves[net].append(loss.detach())

    assert sum(isinstance(module, cn.ComplexNorm) for module in model.modules()) == norms
    found, expected = torch.stack(curves[model]), torch.stack(curves[truth])
    assert expected[-1] < 0.9 * expected[4]
    # Rounding moves the curve by 2e-7; a step moves it by several percent.
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)

    noisy, _ = batch()
    for source, target in ((model, build(architecture)), (truth, cn.convert(build(architecture)))):
        target.load_state_dict(source.state_dict())
        with torch.no_grad():
            assert_matches(target.eval()(noisy), source.eval()(noisy))
