"""What a user on Windows meets after a bare `pip install .`. windows.mk runs these."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.drop_ins import stand_ins
from tests.install.scaffold import TRAIN_A_STEP
from tests.layers.test_workers import check_a_worker_computes_what_its_parent_does
from tests.support import oracle


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_this_is_an_installed_package_on_windows():
    assert sys.platform == "win32"
    assert Path(cn.__file__).parents[1].name == "site-packages"


def test_training_warns_once_and_advises_no_build():
    result = python("-W", "always::UserWarning", "-c", 2 * TRAIN_A_STEP)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("UserWarning") == 1
    assert "need Linux or WSL" in result.stderr
    assert "build" not in result.stderr.partition("UserWarning")[2]


def test_choosing_the_backend_silences_the_warning():
    result = python("-W", "error::UserWarning", "-c", TRAIN_A_STEP, COMPLEXNORM_BACKEND="reference")
    assert result.returncode == 0, result.stderr


def test_self_check_passes():
    result = python("-m", "complexnorm")
    assert result.returncode == 0, result.stderr
    assert "self-check on cpu: ok" in result.stdout


@pytest.mark.parametrize("variable", [None, "COMPLEXNORM_JIT", "COMPLEXNORM_CUDA"])
def test_asking_for_kernels_fails_with_the_reason(variable):
    result = python("-m", "complexnorm", "build", **({variable: "1"} if variable else {}))
    assert result.returncode == 1
    assert "need Linux or WSL" in result.stderr


def test_spawned_worker_computes_what_its_parent_does():
    check_a_worker_computes_what_its_parent_does("spawn")


def test_converted_model_keeps_its_results_and_its_checkpoints(tmp_path):
    original = nn.Sequential(stand_ins.Dccrn(6), nn.PReLU())
    x = torch.randn(5, 6, 4, 4)
    model = cn.convert(copy.deepcopy(original), strict=True, example=(x,))
    assert isinstance(model[0], cn.ComplexNorm)
    oracle.assert_close(model(x), original(x))
    torch.save(model, tmp_path / "model.pt")
    loaded = torch.load(tmp_path / "model.pt", weights_only=False)
    original.load_state_dict(loaded.state_dict())
    oracle.assert_close(loaded.eval()(x), original.eval()(x))


@pytest.mark.parametrize("file", ["every_name", "converted"])
def test_modules_that_were_pickled_on_linux_give_their_results(file):
    path = Path(__file__).parents[1] / "checkpoints" / f"format2_{file}.pt"
    for entry in torch.load(path, weights_only=False).values():
        output = entry["module"].eval()(*copy.deepcopy(entry["inputs"]))
        torch.testing.assert_close(output, entry["eval_output"])
