"""Forwards and models that few people write: each is understood, or refused with its reason."""

import copy
import dataclasses
import functools

import numpy as np
import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.drop_ins import originals, stand_ins
from tests.drop_ins.originals import assert_matches, is_converted, sample


def layer_that(then, **members):
    """A known whitening layer, whose output goes through `then(self, y)`."""

    class ComplexBatchNorm(stand_ins.EspnetDcunet):
        def forward(self, x):
            return then(self, super().forward(x))

    for name, value in members.items():
        setattr(ComplexBatchNorm, name, value)
    return ComplexBatchNorm(3)


def importing(self, y):
    import math

    return y * math.sqrt(1)


class Constants:
    one = 1


REFUSED = {
    "indexes by a tensor or a list": lambda self, y: y[:, [0, 1, 2]],
    "class that may change": lambda self, y: y if isinstance(self, nn.Module) else 0,
    "self.cached, which is a cached_property": lambda self, y: y * self.cached,
    "imports something": importing,
    "attribute names_of_mine": lambda self, y: 0 if hasattr(y, "names_of_mine") else y,
    "super().training": lambda self, y: y * super(stand_ins.EspnetDcunet, self).training,
}
UNDERSTOOD = {
    "a number from a string": lambda self, y: y * float("1"),
    "an attribute that is missing": lambda self, y: y * getattr(Constants, "gain", 1),
    "the class of a tensor": lambda self, y: y if type(y).__name__ == "Tensor" else 0,
    "a size divided by its factor": lambda self, y: y.reshape(2 * y.size(0) // 2, *y.shape[1:]),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_gives_its_reason(reason):
    layer = layer_that(REFUSED[reason], cached=functools.cached_property(lambda self: 1))
    with pytest.raises(ValueError, match="left") as refusal:
        cn.convert(layer, strict=True)
    assert reason in str(refusal.value)


@pytest.mark.parametrize("name", UNDERSTOOD)
def test_harmless_python_is_understood(name):
    truth = originals.randomize(layer_that(UNDERSTOOD[name]))
    layer = cn.convert(copy.deepcopy(truth), strict=True)
    assert is_converted(layer)
    originals.assert_same_function(layer, truth, "espnet_dcunet")


def test_a_layer_that_has_our_private_name_or_lazy_state_is_left(capsys):
    lazy = layer_that(lambda self, y: y)
    lazy.register_buffer("extra", nn.UninitializedBuffer())
    for layer, reason in ((layer_that(lambda self, y: y, _sync=1), "_sync"), (lazy, "initialised")):
        assert not is_converted(cn.convert(layer, verbose=True))
        assert reason in capsys.readouterr().out
    with pytest.raises(ValueError, match="lazy layers"):
        cn.convert(lazy, example=(sample(),))


def test_a_parameter_that_is_gone_sends_the_call_to_the_own_forward():
    layer = cn.convert(stand_ins.EspnetDcunet(3), strict=True)
    name, _ = next(layer.named_parameters())
    delattr(layer, name)
    with pytest.warns(UserWarning, match=f"{name} has changed"), pytest.raises(AttributeError):
        layer(sample())


def test_for_inference_refuses_what_it_cannot_copy_faithfully():
    layer = cn.convert(stand_ins.EspnetDcunet(3), strict=True)
    layer.__class__ = type("Later", (type(layer),), {})
    with pytest.raises(ValueError, match="after it was converted"):
        cn.for_inference(layer)
    with pytest.raises(TypeError, match="got dict"):
        cn.for_inference({})


@dataclasses.dataclass
class Batch:
    spectra: dict


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.synchronised = stand_ins.EspnetDcunet(3), cn.SyncComplexBatchNorm(3)
        self.old, self.new = np.random.RandomState(0), np.random.default_rng(0)
        self.gain = nn.Parameter(torch.ones(()))
        self.register_buffer("history", torch.ones(2))

    def forward(self, batch):
        self.gain.requires_grad_(False)
        self.history.resize_(100)
        noise = self.old.rand() + self.new.random()
        return {"y": Batch({"z": self.synchronised(self.norm(batch.spectra["z"] + noise))})}


def test_the_example_leaves_generators_flags_sizes_and_groups_as_they_were():
    model = Busy()
    handle = model.synchronised._sync
    cn.convert(model, example=(Batch({"z": sample()}),), strict=True)
    assert is_converted(model.norm)
    assert model.old.rand() == np.random.RandomState(0).rand()
    assert model.new.random() == np.random.default_rng(0).random()
    assert model.gain.requires_grad
    assert model.history.tolist() == [1, 1]
    assert model.synchronised._sync is handle


def test_an_argument_that_no_rule_takes_runs_the_own_forward():
    truth = stand_ins.EspnetDcunet(3)
    layer, z = cn.convert(copy.deepcopy(truth), strict=True), sample()
    with pytest.warns(UserWarning, match="own forward"):
        assert_matches(
            layer(z[:, :, 0, 0, None, None, None]), truth(z[:, :, 0, 0, None, None, None])
        )


def test_a_nested_tensor_reaches_the_own_forward():
    class ComplexBatchNorm(stand_ins.EspnetDcunet):
        def forward(self, x):
            return super().forward(x.contiguous())

    nested = torch.nested.nested_tensor([sample()[0], sample()[0]])
    with pytest.raises(Exception) as own:  # noqa: PT011
        ComplexBatchNorm(3)(nested)
    layer = cn.convert(ComplexBatchNorm(3), strict=True)
    with pytest.warns(UserWarning, match="own forward"), pytest.raises(own.type) as converted:
        layer(nested)
    assert str(converted.value) == str(own.value)
