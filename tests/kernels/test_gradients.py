"""Gradients are right in every mode, and only those that are asked for are made."""

import itertools

import pytest
import torch

import complexnorm as cn
from complexnorm import ops
from tests.support import oracle
from tests.support.forms import FORMS, layout_of, map_parts, parts_of, to_form
from tests.support.steps import allocations


def subsets(*names):
    sizes = range(1, len(names) + 1)
    return ["+".join(chosen) for n in sizes for chosen in itertools.combinations(names, n)]


def gradcheck(device, wanted, form="complex", shape=(3, 2, 2), slope=None, **options):
    state = oracle.random_state(shape[1], device, torch.float64)
    if not options.get("whiten", True):
        state["weight"] = state["weight"][:, 0] + 0.7
    parts = parts_of(to_form(oracle.sample(shape, device, torch.complex128), form))
    tensors = {"weight": state["weight"], "bias": state["bias"]}
    if isinstance(slope, list):
        tensors["slope"] = torch.tensor(slope, dtype=torch.float64, device=device)
    arguments = [t.requires_grad_(name in wanted) for name, t in tensors.items()]
    arguments += [part.requires_grad_("input" in wanted) for part in parts]

    def layer(weight, bias, *rest):
        learned, given = rest[: -len(parts)], rest[-len(parts) :]
        return ops.complex_batch_norm(
            map_parts(torch.clone, given if form == "pair" else given[0]),
            state["running_mean"].clone(),
            state["running_cov"].clone(),
            weight,
            bias,
            layout=layout_of(form),
            negative_slope=learned[0] if learned else slope,
            **options,
        )

    # Large inputs are checked along random directions, instead of entry by entry.
    assert torch.autograd.gradcheck(layer, arguments, fast_mode=parts[0].numel() > 48)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("wanted", subsets("input", "weight", "bias"))
@pytest.mark.parametrize("form", FORMS)
def test_every_subset_of_gradients_in_every_form(form, wanted, training, device):
    gradcheck(device, wanted, form, training=training)
    gradcheck(device, wanted, form, (2, 2, 67), training=training)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("slope", "wanted"),
    [(slope, wanted) for slope in (None, 0.2) for wanted in subsets("input", "weight", "bias")]
    + [([0.1, 0.6], wanted) for wanted in subsets("input", "weight", "bias", "slope")]
    + [([0.3], "input+slope")],
    ids=str,
)
def test_activations_in_and_out_of_place(slope, wanted, inplace, training, device):
    gradcheck(device, wanted, slope=slope, inplace=inplace, training=training)
    gradcheck(device, wanted, "pair", (2, 2, 67), slope, inplace=inplace, training=training)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("wanted", subsets("input", "weight", "bias"))
def test_relu(wanted, training, device):
    gradcheck(device, wanted, slope=0, training=training)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_split_norm(form, inplace, training, device, backend):
    everything = "input+weight+bias+slope"
    gradcheck(
        device, everything, form, slope=[0.2], whiten=False, inplace=inplace, training=training
    )


@pytest.mark.parametrize("training", [True, False])
def test_expanded_gradient_of_a_plain_sum(training, device):
    norm = oracle.randomize(cn.ComplexBatchNorm(3, device=device)).train(training)
    x = oracle.sample((4, 3, 20), device).requires_grad_()
    expected = torch.autograd.grad(oracle.layer_output(norm, x).sum().real, (x, norm.bias))
    for found, exact in zip(
        torch.autograd.grad(norm(x).sum().real, (x, norm.bias)), expected, strict=True
    ):
        oracle.assert_close(found, exact)


@pytest.mark.parametrize("inplace", [False, True])
def test_backward_can_be_repeated_and_leaves_its_arguments_alone(inplace, device):
    norm = cn.ComplexBatchNorm(3, activation=torch.nn.PReLU(), inplace=inplace, device=device)
    x = oracle.sample((4, 3, 20), device).requires_grad_()
    y, g = norm(x.clone()), oracle.sample(x.shape, device, seed=1)
    before = y.detach().clone(), g.clone()
    first, second = (torch.autograd.grad(y, x, g, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(y, before[0])
    assert torch.equal(g, before[1])


@pytest.mark.parametrize("training", [True, False])
def test_backward_uses_the_mode_and_statistics_of_its_own_forward(training, device, backend):
    norm = oracle.randomize(cn.ComplexBatchNorm(3, device=device, dtype=torch.float64))
    x, g = (oracle.sample((6, 3), device, torch.complex128, seed) for seed in (0, 1))
    inputs = (x.requires_grad_(), norm.weight)
    expected = torch.autograd.grad(oracle.layer_output(norm.train(training), x), inputs, g)
    y = norm(x)
    norm.train()(5 * g + 3)
    norm.train(not training)
    for found, exact in zip(torch.autograd.grad(y, inputs, g), expected, strict=True):
        oracle.assert_close(found, exact, torch.float64)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("wanted", subsets("input", "weight", "bias"))
def test_backward_allocates_only_what_is_asked_for(wanted, training):
    norm = cn.ComplexBatchNorm(3).train(training)
    x = oracle.sample((4, 3, 20))
    tensors = {"input": x, "weight": norm.weight, "bias": norm.bias}
    needed = [t for name, t in tensors.items() if t.requires_grad_(name in wanted).requires_grad]
    y, g = norm(x), torch.ones_like(x)
    sizes = allocations(lambda: torch.autograd.grad(y, needed, g))
    of_gradients = [size for size in sizes if size in {t.nbytes for t in tensors.values()}]
    assert of_gradients == [t.nbytes for t in needed]
