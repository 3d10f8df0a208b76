"""Each recording holds three training steps and one in eval of a real layer, in float32."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import complexnorm as cn

from .originals import ORIGINALS, assert_matches, call, is_converted, step
from .per_sample_originals import PER_SAMPLE


class Recording:
    def __init__(self, path):
        with np.load(path) as file:
            meta = json.loads(str(file["meta"]))
            self.arrays = {key: torch.from_numpy(file[key]) for key in file if key != "meta"}
        self.title, self.name, self.kwargs = path.stem, meta["drop_in"], meta["kwargs"]

    def under(self, prefix):
        items = self.arrays.items()
        return {key.removeprefix(prefix): value for key, value in items if key.startswith(prefix)}

    def replay(self, layer, device="cpu"):
        def on_cpu(tensors):
            return {key: tensor.cpu() for key, tensor in sorted(tensors.items())}

        assert list(layer.state_dict()) == list(self.under("state0/"))
        layer.load_state_dict(self.under("state0/"))
        layer.to(device)
        for k in range(3):
            expected = self.under(f"step{k}/")
            given = expected.pop("input").to(device), expected.pop("grad_output").to(device)
            assert_matches(on_cpu(step(layer, self.name, *given)), on_cpu(expected))
        assert_matches(on_cpu(layer.state_dict()), on_cpu(self.under("state3/")))
        output = call(layer.eval(), self.name, self.arrays["eval/input"].to(device))
        assert_matches(output.cpu(), self.arrays["eval/output"])


FOLDER = Path(__file__).parent / "recordings"
BY_TITLE = {path.stem: Recording(path) for path in sorted(FOLDER.rglob("*.npz"))}
BUILDERS = {name: entry[0] for name, entry in (ORIGINALS | PER_SAMPLE).items()}
RECORDINGS = [r for r in BY_TITLE.values() if r.name in BUILDERS]
OF_STAND_INS = [r for r in RECORDINGS if BUILDERS[r.name].__module__.startswith("tests.")]


def test_every_drop_in_has_a_recording():
    assert {recording.name for recording in RECORDINGS} == set(cn.compat.names()) == set(BUILDERS)


@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda recording: recording.title)
def test_drop_in_reproduces_the_recording(recording, backend, device):
    recording.replay(cn.compat.drop_in(recording.name, **recording.kwargs), device)


@pytest.mark.parametrize("recording", OF_STAND_INS, ids=lambda recording: recording.title)
def test_stand_in_reproduces_the_recording_before_and_after_conversion(recording):
    build = BUILDERS[recording.name]
    recording.replay(build(**recording.kwargs))
    converted = cn.convert(build(**recording.kwargs), strict=True)
    assert is_converted(converted)
    recording.replay(converted)


def test_circular_instance_norm_reproduces_merlin(backend, device):
    recording = copy.copy(BY_TITLE["merlin_instance"])
    recording.name = "complextorch"  # which is called in the same way
    recording.replay(cn.ComplexInstanceNorm2d(3, circular=True), device)
