"""The demo, run as a user runs it."""

import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import soundfile
from matplotlib.image import imread

import denoise
from audio import RATE
from evaluation import si_sdr
from synthesis import utterances


def torchrun(*arguments):
    """Runs the demo in two processes on loopback, and gives what they printed."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [denoise.__file__, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            stdout, _ = process.communicate(timeout=300)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun stop its workers
    assert process.returncode == 0
    return stdout


@pytest.fixture
def main(run_example):
    return partial(run_example, denoise)


def scores(stdout):
    (found,) = re.findall(r"(\S+) dB before, (\S+) dB after", stdout)
    return map(float, found)


@pytest.mark.parametrize("gain", [1, -0.1])
def test_si_sdr_is_the_power_ratio_at_any_gain(gain):
    clean, error = np.array([3.0, 4.0]), np.array([0.4, -0.3])
    assert si_sdr(gain * (clean + error), clean) == pytest.approx(20)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["group", "instance"])
def test_other_norms_denoise_too(norm, main):
    before, after = scores(main("--steps", 15, "--norm", norm)[1].out)
    assert after > before + 2


@pytest.mark.integration
def test_a_short_run_denoises_and_writes_what_it_scored(main, tmp_path):
    status, output = main("--steps", 25)
    assert status == 0
    assert "25/25" in output.err
    before, after = scores(output.out)
    assert after > before + 3

    clean = utterances()[-1]
    for name, score in [("noisy.wav", before), ("denoised.wav", after)]:
        wave, rate = soundfile.read(tmp_path / name)
        assert rate == RATE
        assert si_sdr(wave, clean) == pytest.approx(score, abs=0.06)  # printed to 0.1 dB
    assert imread(tmp_path / "spectrograms.png").std() > 0.1


def test_one_short_recording_is_enough(main, tmp_path):
    soundfile.write(tmp_path / "voice.flac", 0.1 * np.sin(0.1 * np.arange(1, 0.7 * RATE)), RATE)
    status, output = main("--data", tmp_path / "voice.flac", "--steps", 1)
    assert status == 0
    assert "Training on 0.6 s of speech, holding out 0.1 s" in output.out
    assert np.isfinite([*scores(output.out)]).all()


def test_bad_arguments_end_in_a_message(main, tmp_path):
    broken = tmp_path / "broken.wav"
    broken.write_text("not audio")
    for arguments, message in [
        (("--data", tmp_path), f"{broken}: cannot be read as audio"),
        (("--data", tmp_path / "missing"), "missing: No such file or directory"),
        (("--steps", 0), "--steps must be at least 1"),
        (("--out", broken), f"cannot write to the folder {broken}"),
    ]:
        status, output = main(*arguments)
        assert status != 0
        assert message in output.err


@pytest.mark.slow
def test_two_processes_train_the_network_that_one_does(main, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # gloo, whatever GPUs there are
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert main("--steps", 3)[0] == 0
    stdout = torchrun("--steps", 3, "--out", tmp_path / "two")
    assert "(2 x cpu)" in stdout
    assert stdout.count("SI-SDR") == 1

    one, _ = soundfile.read(tmp_path / "denoised.wav")
    two, _ = soundfile.read(tmp_path / "two" / "denoised.wav")
    assert si_sdr(two, one) > 50
