"""Plain layers with random edits are either refused or equal to their originals."""

import random
import warnings

import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.drop_ins.originals import is_converted

# Each has the slots `before` and `after`, and a constant `one`.
LAYERS = {
    "whitening": """
class Layer(stand_ins.EspnetDcunet):
    def __init__(self):
        super().__init__(4, track_running_stats=True)
    def forward(self, z):
        {before}
        y = super().forward(z) * {one}
        {after}
        return y
""",
    "split": """
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.re, self.im = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
    def forward(self, z):
        {before}
        y = torch.complex(self.re(z.real), self.im(z.imag * {one}))
        {after}
        return y
""",
    "modReLU": """
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.full((4, 1, 1), -0.3))
    def forward(self, z):
        {before}
        y = (z.abs() + self.bias * {one}).relu() * z.sgn()
        {after}
        return y
""",
}
# Edits of a tensor `t`, which do nothing until a switch flips, or a size or a value passes `n`.
EDITS = [
    "t = t * 2 if self.switch else t",
    "t = t * CONFIG.gain",
    "t = t.conj() if SWITCHES[0] else t",
    "t = t * 2 if len(t) > {n} else t",
    "t = t * 2 if t.shape[-1] == {n} else t",
    "t = t * 2 if t.abs().max() > {n} else t",
    "t = t * 2 if t.dim() == 3 else t",
    "t = t if self.training or not self.switch else t * 2",
    "t = torch.complex(t.real.clamp(-{n}, {n}), t.imag)",
    "t = t / (t.abs() / {n}).clamp(min=1)",
    "t = torch.cat([t[:{n}], 2 * t[{n}:]])",
    "t = t + 1e-4 * t.detach() - 1e-4 * t",
    "self.calls += 1; t = t * 2 if self.calls > 2 else t",
    "t = t.clone(); t.real.mul_(CONFIG.gain)",
    "t = t.contiguous()",
]


def build(source):
    scope = {"__name__": __name__}
    exec("import types, torch\nfrom torch import nn\nfrom tests.drop_ins import stand_ins", scope)
    exec("CONFIG, SWITCHES = types.SimpleNamespace(gain=1), [False]" + source, scope)
    torch.manual_seed(0)
    layer = scope["Layer"]().double()
    layer.switch, layer.calls = False, 0
    return layer, scope


def life_of(layer, scope, seed):
    """Use the layer on other sizes and scales, while its switches flip one by one."""
    draw, seen = random.Random(seed), []
    events = [
        lambda: setattr(layer, "switch", True),
        lambda: setattr(scope["CONFIG"], "gain", 3),
        lambda: scope["SWITCHES"].insert(0, True),
        layer.eval,
    ]
    draw.shuffle(events)
    torch.manual_seed(seed)
    for event in [layer.train] * 2 + events:
        event()
        shape = (draw.choice([2, 9, 70]), 4, 3, draw.choice([2, 8, 64]))
        leaf = (draw.choice([1, 1e3]) * torch.randn(shape, dtype=torch.complex128)).requires_grad_()
        y = layer(z := leaf * 1)
        if draw.random() < 0.3:  # a later write, which not every original survives
            z += 1
        try:
            gradients = torch.autograd.grad(y, [leaf, *layer.parameters()], torch.randn_like(y))
        except RuntimeError:
            gradients = None
        seen.append((y.detach(), [b.detach().clone() for b in layer.buffers()], gradients))
        for name, buffer in layer.named_buffers(recurse=False):
            setattr(layer, name, buffer.detach())
    return seen


@pytest.mark.parametrize("kind", LAYERS)
def test_edited_layer_is_refused_or_equal(kind):
    outcomes = set()
    for seed in range(25):
        draw = random.Random(f"{kind} {seed}")
        slots = {"before": "pass", "after": "pass", "one": draw.choice(["1"] * 5 + ["1.00001"])}
        for slot, name in draw.sample([("before", "z"), ("after", "y")], draw.choice([1, 1, 2])):
            edit = draw.choice(EDITS).format(n=draw.choice([8, 64, 500]))
            slots[slot] = f"t = {name}; {edit}; {name} = t"
        source = LAYERS[kind].format(**slots)
        layer, scope = build(source)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cn.convert(
                nn.Sequential(layer), example=(torch.randn(3, 4, 5, 6).to(torch.complex128),)
            )
            outcomes.add(is_converted(layer))
            found = life_of(layer, scope, seed)
        for ours, theirs in zip(found, life_of(*build(source), seed), strict=True):
            compared = slice(2 if theirs[2] is None else 3)
            torch.testing.assert_close(
                ours[compared], theirs[compared], rtol=1e-6, atol=1e-6, msg=source
            )
    assert outcomes == {True, False}
