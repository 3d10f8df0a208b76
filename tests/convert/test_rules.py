"""A user's rule serves only after a comparison, and only the calls that the guard lets pass."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.drop_ins.originals import is_converted
from tests.support import oracle
from tests.support.watchers import needs_torchscript

from .public_norms import PastedModReLU

Z = oracle.sample((5, 7, 6))
AXIS = -1
pytestmark = pytest.mark.filterwarnings("ignore:.*runs its own forward")


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.eps = nn.Parameter(torch.ones(6)), 1e-4
        self.child = nn.Identity()

    def forward(self, z, factor: float = 1.0):
        power = z.abs().square().mean(AXIS, keepdim=True)
        return self.child(factor * z * (power + self.eps).rsqrt() * self.gain)

    def size(self):
        return len(self.gain)


calls = []


def right(module, z):
    calls.append(module)
    return cn.ops.complex_rms_norm(z, 6, module.gain, module.eps)


def with_rule():
    module = cn.convert(Norm(), example=(Z,), rules={Norm: right}, strict=True)
    module.gain.data.uniform_(0.5, 2)
    calls.clear()
    return module


def assert_runs(module, by_rule, *args):
    calls.clear()
    args = args or (Z,)
    torch.testing.assert_close(module(*args), Norm.forward(module, *args))
    assert calls == [module] * by_rule


WRONG = {
    "another function": lambda m, z: cn.ops.complex_layer_norm(z, 6, m.gain, eps=m.eps),
    "right at the initial weights": lambda m, z: cn.ops.complex_rms_norm(z, 6, m.gain**2, m.eps),
    "ignores the weights": lambda m, z: cn.ops.complex_rms_norm(z, 6, None, m.eps),
    "another eps": lambda m, z: cn.ops.complex_rms_norm(z, 6, m.gain, 1.1 * m.eps),
    "no gradient of the weights": lambda m, z: cn.ops.complex_rms_norm(z, 6, m.gain.data, m.eps),
    "no gradient of the input": lambda m, z: right(m, z.detach()),
    "right in training": lambda m, z: right(m, z) * (1 if m.training else 1.01),
    "right at one size": lambda m, z: right(m, z) * (len(z) / 5),
    "NaN at zero": lambda m, z: right(m, z) * (z.abs() / z.abs()).detach(),
    "another dtype": lambda m, z: right(m, z).to(torch.complex64),
    "another type": lambda m, z: (right(m, z),),
    "overwrites its input": lambda m, z: z.copy_(right(m, z.clone())),
    "changes the state": lambda m, z: (right(m, z), m.gain.data.mul_(1.01))[0],
    "raises": lambda m, z: m.weight * z,
}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_rule_is_refused(name):
    module, rules = Norm(), {Norm: WRONG[name]}
    with pytest.raises(ValueError, match="its rule does|your rule"):
        cn.convert(module, example=(Z,), rules=rules, strict=True)
    with pytest.warns(UserWarning, match="Your rule is not used"):
        cn.convert(module, example=(Z,), rules=rules)
    assert type(module) is Norm
    assert module.gain.eq(1).all()


class Counting(Norm):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(0))

    def forward(self, z):
        self.count += self.training
        return super().forward(z)


class Keeping(Norm):
    def forward(self, z):
        self.last = z.abs().mean()
        return super().forward(z)


class Logging(Norm):
    sizes = []  # noqa: RUF012

    def forward(self, z):
        Logging.sizes.append(len(z))
        return super().forward(z)


class Reporting(Norm):
    def __init__(self):
        super().__init__()
        self.report = [].append

    def forward(self, z):
        self.report(len(z))
        return super().forward(z)


def hooked():
    module = Norm()
    module.child.register_forward_hook(lambda *_: None)
    return module


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (Counting, "count"),
        (Keeping, "writes to self.last"),
        (Logging, "writes to sizes"),
        (Reporting, "uses self.report"),
        (hooked, "has hooks"),
    ],
)
def test_module_that_does_more_than_the_rule_is_left_alone(build, reason):
    module = build()
    with pytest.raises(ValueError, match=reason):
        cn.convert(module, example=(Z,), rules={type(module): right}, strict=True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"rules": {Norm: right}}, ValueError, "need an example"),
        ({"rules": [right], "example": (Z,)}, TypeError, "rules must be a dict"),
        ({"rules": {"Norm": right}, "example": (Z,)}, TypeError, "module classes"),
        ({"rules": {Keeping: right}, "example": (Z,)}, ValueError, "no module is of exactly"),
        ({"rules": {Norm: right}, "example": lambda model: Z}, ValueError, "does not call it"),
    ],
)
def test_rule_that_could_not_be_used_is_not_ignored(arguments, error, message):
    with pytest.raises(error, match=message):
        cn.convert(Norm(), strict=True, **arguments)


def test_module_keeps_its_identity_state_methods_and_hooks():
    module, seen = Norm(), []
    gain, text = module.gain, repr(module)
    module.register_forward_hook(lambda *_: seen.append(1))
    assert cn.convert(module, example={"z": Z}, rules={Norm: right}, strict=True) is module
    assert isinstance(module, Norm)
    assert module.gain is gain
    assert (module.size(), repr(module), list(module.state_dict())) == (6, text, ["gain"])
    seen.clear()
    calls.clear()
    module(z=Z)
    assert (seen, calls) == ([1], [module])


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def replica(module):
    """As DataParallel makes one for each device."""
    duplicate = module._replicate_for_data_parallel()
    duplicate.gain = 2 * module.gain
    return duplicate


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, saved_and_loaded, replica])
def test_copy_uses_the_rule_on_its_own_state(duplicate):
    assert_runs(duplicate(with_rule()), by_rule=True)


def test_pickle_opens_without_a_rule_that_has_no_name():
    module = cn.convert(Norm(), example=(Z,), rules={Norm: lambda m, z: right(m, z)}, strict=True)
    assert_runs(pickle.loads(pickle.dumps(module)), by_rule=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.child.register_forward_hook(lambda _, __, y: 2 * y),
        lambda module: setattr(module, "child", nn.Tanh()),
        lambda module: setattr(module, "eps", 0.5),
    ],
)
def test_own_forward_runs_after_a_change_that_the_comparison_did_not_see(change):
    assert_runs(module := with_rule(), True)
    change(module)
    assert_runs(module, False)


def test_own_forward_runs_after_its_class_or_a_global_is_patched(monkeypatch):
    module = with_rule()
    with monkeypatch.context() as patch:
        patch.setattr(Norm, "forward", lambda self, z: 2 * z)
        assert_runs(module, False)
    assert_runs(module, True)
    monkeypatch.setitem(globals(), "AXIS", 0)
    assert_runs(module, False)


@pytest.mark.parametrize("args", [(Z, 3.0), (Z.real,), (Z[0],)])
def test_own_forward_takes_other_kinds_of_arguments(args):
    assert_runs(with_rule(), False, *args)


def test_for_inference_gives_the_own_forward_back():
    assert type(cn.for_inference(module := with_rule())) is Norm
    assert is_converted(module)


@pytest.mark.parametrize(
    "trace",
    [
        torch.fx.symbolic_trace,
        lambda model: torch.export.export(model, (Z,)).module(),
        lambda model: torch.compile(model, backend="eager", fullgraph=True),
    ],
)
def test_tracers_get_the_own_forward(trace):
    model = nn.Sequential(with_rule())
    found = trace(model)(Z)
    assert not calls
    torch.testing.assert_close(found, model(Z))


@needs_torchscript
def test_script_gets_the_own_forward():
    model = cn.convert(nn.Sequential(PastedModReLU(7)), example=(z := Z[..., None],))
    assert is_converted(model[0])
    torch.testing.assert_close(torch.jit.script(model)(z), model(z))


def test_second_convert_keeps_the_rule():
    assert_runs(cn.convert(with_rule(), example=(Z,), strict=True), by_rule=True)


class Root(torch.autograd.Function):
    gain = 1

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := Root.gain * x.rsqrt())
        return y

    @staticmethod
    def backward(ctx, g):
        return -0.5 * g * ctx.saved_tensors[0] ** 3


class Unusual(Norm):
    def forward(self, z):
        power = torch.where(z.real > 0, z.real**2, z.real.square()) + z.imag.mul(z.imag)
        return z * Root.apply(power.mean(-1, keepdim=True) + self.eps) * self.gain


@pytest.mark.parametrize(("name", "value"), [("gain", 2), ("apply", torch.sqrt)])
def test_vouched_module_may_use_any_operation_and_is_still_guarded(name, value, monkeypatch):
    module = cn.convert(Unusual(), example=(Z,), rules={Unusual: right}, strict=True)
    calls.clear()
    torch.testing.assert_close(module(Z), Unusual()(Z))
    monkeypatch.setattr(Root, name, value)
    torch.testing.assert_close(module(Z), Unusual()(Z))
    assert calls == [module]


def test_what_only_the_rule_reads_is_guarded_too():
    module = Norm()
    module.width = 6

    def rule(module, z):
        return cn.ops.complex_rms_norm(z, module.width, module.gain, module.eps)

    cn.convert(module, example=(Z,), rules={Norm: rule}, strict=True).width = 7
    with pytest.warns(UserWarning, match="its width has changed"):
        torch.testing.assert_close(module(Z), Norm()(Z))


def test_plain_arguments_that_the_example_shows_reach_the_rule():
    rules = {Norm: lambda module, z, factor: factor * right(module, z)}
    module = cn.convert(Norm(), example=(Z, 3.0), rules=rules, strict=True)
    assert_runs(module, True, Z, 3.0)
    assert_runs(module, False, Z, 2.0)


def test_error_of_a_rule_is_not_swallowed():
    errors = []

    def rule(module, z):
        if errors:
            raise errors[0]
        return right(module, z)

    module = cn.convert(Norm(), example=(Z,), rules={Norm: rule}, strict=True)
    errors.append(RuntimeError("out of memory"))
    with pytest.raises(RuntimeError, match="out of memory"):
        module(Z)
