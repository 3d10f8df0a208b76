"""Running statistics that have settled on a batch give that batch's training output."""

import pytest
import torch

import complexnorm as cn
from tests.support import oracle
from tests.support.bounds import tolerance
from tests.support.hard_cases import hard_cases

CASES = {name: x for name, x in hard_cases(big=False) if len(x) == 8 and x.isfinite().all()}


@pytest.mark.parametrize("name", CASES)
def test_eval_agrees_with_training_on_hard_data(name, device):
    x = CASES[name].to(device)
    norm = cn.ComplexBatchNorm(4, affine=False, device=device)
    for _ in range(1100):  # until the initial values are gone, even beside a spread of 1e-20
        trained = norm(x)
    size = trained.abs().amax((0, 2)).cpu()
    error = (norm.eval()(x) - trained).abs().amax((0, 2)).cpu()
    # The factor n / (n - 1) changes the output by 1.2e-4.
    assert (error <= 0.01 * size + 2 * tolerance(CASES[name], norm.eps)["y"]).all()


def test_a_running_mean_in_float32_reaches_its_goal(device, backend):
    norm = cn.ComplexBatchNorm(2, momentum=0.01, device=device)
    x = oracle.sample((64, 2), device) + (1e6 - 1e6j)
    goal = oracle.moments(x)[0].float().to(device)
    norm.running_mean.copy_(goal + 1)  # a hundredth of this is under half of the last place
    for _ in range(20):
        norm(x)
    assert torch.equal(norm.running_mean, goal)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("stored", [torch.float32, torch.float64])
def test_a_covariance_of_either_precision_loads_as_float64(stored, assign):
    state = oracle.randomize(cn.ComplexBatchNorm(3)).state_dict()
    state["running_cov"] = state["running_cov"].to(stored)
    norm = cn.ComplexBatchNorm(3)
    norm.load_state_dict(state, assign=assign)
    torch.testing.assert_close(norm.running_cov, state["running_cov"].double(), rtol=0, atol=0)
