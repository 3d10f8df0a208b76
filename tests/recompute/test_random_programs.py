"""Random small graphs give the same bits with and without recomputing."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import complexnorm as cn

from .models import assert_equal, loss_of

SHAPE = (2, 4, 3, 5)
ACTIVATIONS = [
    F.relu,
    F.relu_,
    lambda x: F.leaky_relu(x, 0.3),
    lambda x: F.leaky_relu_(x, 0.1),
    lambda x: F.relu(x).clone(),
    F.gelu,
    F.silu,
    lambda x: F.silu(x, inplace=True),
]


class Program(nn.Module):
    """Draws its steps from a seed. Its values are complex, real with an axis of 2, or one part."""

    def __init__(self, seed, device):
        super().__init__()
        torch.manual_seed(seed)
        self.seed = seed
        self.norms = nn.ModuleList(
            [
                cn.ComplexBatchNorm(4, layout="last"),
                cn.ComplexBatchNorm(4, layout="last", activation=nn.PReLU(), use_global_stats=True),
                cn.ComplexGroupNorm(2, 4, layout="last"),
                cn.ComplexInstanceNorm(4, layout="last"),
                cn.ComplexLayerNorm((3, 5), layout="last"),
                cn.ComplexRMSNorm(5, layout="last"),
            ]
        )
        self.mod_relu = cn.ModReLU(4, -0.5, layout="last")
        self.prelu, self.mix = nn.PReLU(4), nn.Linear(2, 2)
        self.x, self.gain = nn.Parameter(torch.randn(*SHAPE, 2)), nn.Parameter(torch.rand(()) + 1)
        self.to(device)

    def forward(self):
        self.draw, self.values, self.inputs = random.Random(self.seed), [self.x * self.gain], []
        self.overwrote_an_input = False
        steps = [self.normalize, self.activate, self.view, self.join, self.read, self.write]
        steps += [self.in_checkpoint, self.in_autocast, self.gate]
        self.normalize()
        for step in self.draw.choices(steps, [3, 6, 3, 2, 4, 1.2, 0.5, 0.5, 2], k=9):
            step()
        total = sum(self.pairs(self.times_gain(value)) for value in self.values[-3:])
        y = self.norms[2](total)
        if self.draw.random() < 0.2:
            self.write()
        del self.values, self.inputs
        return y

    def pick(self):
        return self.values[-min(len(self.values), self.draw.choice([1, 1, 1, 2, 3, 5]))]

    def pick_real(self):
        return torch.view_as_real(value) if (value := self.pick()).is_complex() else value

    def pick_part(self):
        value = self.pick_real()
        return value if value.ndim == 4 else value[..., self.draw.randrange(-2, 2)]

    def pairs(self, value):
        if value.is_complex():
            return torch.view_as_real(value)
        return value if value.ndim == 5 else torch.stack((value, -value.flip(0)), -1)

    def times_gain(self, value):
        return value * self.gain  # which saves the value

    def normalize(self):
        value = self.pick()
        x = (value, self.pick_part()) if value.ndim == 4 and not value.is_complex() else (value,)
        x = tuple(map(self.times_gain, x)) if self.draw.random() < 0.8 else x
        self.inputs += x
        y = self.draw.choice(self.norms)(x if len(x) == 2 else x[0])
        self.values += y if len(x) == 2 else [y]

    def activate(self):
        value, activation = self.pick_real(), self.draw.choice([*ACTIVATIONS, self.prelu])
        version = value._version
        self.values.append(activation(value))
        if value._version != version:
            self.note_write(value)

    def gate(self):
        value = self.pick()
        is_part = value.ndim == 4 and not value.is_complex()
        self.values += self.mod_relu(value, self.pick_part()) if is_part else [self.mod_relu(value)]

    def view(self):
        value = self.pick_real()
        views = [self.pick_part, lambda: value.flatten(0, 1).view_as(value), lambda: value]
        views.append(lambda: value.permute(1, 0, *range(2, value.ndim)).transpose(0, 1))
        if value.ndim == 5 and value.is_contiguous():
            views.append(lambda: torch.view_as_complex(value))
        self.values.append(self.draw.choice(views)())

    def join(self):
        parts = [self.pick_part() for _ in range(2)]
        if self.draw.random() < 0.5:
            parts = [self.draw.choice([F.relu, F.gelu, self.prelu])(part) for part in parts]
        is_complex = self.draw.random() < 0.8
        self.values.append(torch.complex(*parts) if is_complex else torch.stack(parts, -1))

    def read(self):
        value = self.pick()
        value = value.conj() if self.draw.random() < 0.2 else value
        self.values.append(self.times_gain(value) + self.draw.choice([0, 1]) * value.sin())

    def write(self):
        value, how = self.pick(), self.draw.randrange(3)
        self.note_write(value)
        with torch.set_grad_enabled(how > 0):
            (value.detach() if how == 1 else value).mul_(1.5)

    def note_write(self, value):
        storage = value.untyped_storage()
        self.overwrote_an_input |= any(x.untyped_storage() is storage for x in self.inputs)

    def in_checkpoint(self):
        function = self.draw.choice([self.prelu, F.relu, self.norms[2]])
        value = self.pairs(self.pick())
        self.values.append(checkpoint(function, value, use_reentrant=self.draw.random() < 0.3))

    def in_autocast(self):
        with torch.autocast(self.x.device.type, torch.bfloat16):
            y = self.prelu(self.norms[0](self.mix(self.pairs(self.pick()))))
            self.values.append(self.mix(y).float())


def outcome(program):
    """The output and the gradients by one of four kinds of backward, or the error."""
    try:
        loss = loss_of(y := program())
        kind, parameters = program.seed % 4, list(program.parameters())
        if kind == 1:  # which does not run every norm's own backward
            wanted = program.prelu.weight, program.norms[2].weight
            return y, torch.autograd.grad(loss, wanted, allow_unused=True)
        if kind == 2:
            loss.backward(retain_graph=True)
        if kind == 3:
            loss = torch.autograd.grad(loss, program.x, create_graph=True)[0].square().sum()
        loss.backward()
        return y, [parameter.grad for parameter in parameters]
    except RuntimeError as error:
        return error


def check_programs(seeds, device, replays):
    recomputed = 0
    for seed in seeds:
        kept, program = Program(seed, device), Program(seed, device)
        for norm in program.norms:
            norm._recomputes = True
        expected = outcome(kept)
        replays.clear()
        found = outcome(program)
        if isinstance(expected, RuntimeError):
            assert isinstance(found, RuntimeError), (seed, expected)
        elif isinstance(found, RuntimeError):
            assert program.overwrote_an_input, (seed, found)
            assert "complexnorm cannot recompute" in str(found), seed
        else:
            assert_equal({seed: found}, {seed: expected})
            recomputed += bool(replays)
    assert recomputed > len(seeds) / 4


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_same_bits_or_the_named_error(first, device, replays):
    check_programs(range(first, first + 100), device, replays)


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_many_more_programs(device, replays):
    check_programs(range(400, 5000), device, replays)
