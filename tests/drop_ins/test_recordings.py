"""Each recording holds three training steps and one in eval of a real layer, in float32."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import complexnorm as cn

from . import stand_ins
from .originals import ORIGINALS, assert_matches, call, is_drop_in, step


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


RECORDINGS = [Recording(path) for path in sorted(Path(__file__).parent.glob("recordings/*.npz"))]
OF_STAND_INS = [r for r in RECORDINGS if ORIGINALS[r.name][0].__module__ == stand_ins.__name__]


def test_every_drop_in_has_a_recording():
    assert {recording.name for recording in RECORDINGS} == set(cn.compat.names()) == set(ORIGINALS)


@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda recording: recording.title)
def test_drop_in_reproduces_the_recording(recording, backend, device):
    recording.replay(cn.compat.drop_in(recording.name, **recording.kwargs), device)


@pytest.mark.parametrize("recording", OF_STAND_INS, ids=lambda recording: recording.title)
def test_stand_in_reproduces_the_recording_before_and_after_conversion(recording):
    build = ORIGINALS[recording.name][0]
    recording.replay(build(**recording.kwargs))
    converted = cn.convert(build(**recording.kwargs), strict=True)
    assert is_drop_in(converted)
    recording.replay(converted)
