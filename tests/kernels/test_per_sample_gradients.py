"""The gradients of group, layer and RMS norm are right, whichever of them are asked for."""

from dataclasses import replace

import pytest
import torch

from tests.support.forms import FORMS, channels_last, map_parts, parts_of
from tests.support.per_sample import STATISTICS, WEIGHTS, Norm
from tests.support.steps import allocations

from .test_gradients import subsets

NORMS = {
    "instance, columns": Norm((2, 2, 5), 2),
    "instance, planes": Norm((2, 2, 67), 2),
    "group, columns": Norm((2, 4, 3), 2),
    "group, planes": Norm((2, 4, 35), 2),
    "group of one entry": Norm((1, 4, 35), 2),
    "short rows": Norm((3, 5)),
    "rows": Norm((19, 3, 23), axes=2),
}


def gradcheck(
    norm, device, wanted, form="complex", weight="matrix", slopes=None, arrange=torch.clone
):
    tensors = dict(
        zip(("weight", "bias"), norm.parameters(device, torch.float64, weight), strict=False)
    )
    if slopes:
        tensors["slope"] = torch.tensor(slopes, dtype=torch.float64, device=device)
    parts = parts_of(map_parts(arrange, norm.sample(device, form, torch.float64)))
    arguments = [part.requires_grad_("input" in wanted) for part in parts]
    arguments += [t.requires_grad_(name in wanted) for name, t in tensors.items()]

    def layer(*values):
        x, parameters = values[: len(parts)], list(values[len(parts) :])
        slope = parameters.pop() if slopes else None
        return norm.ours(x if form == "pair" else x[0], form, *parameters, slope=slope)

    # Large inputs are checked along random directions, instead of entry by entry.
    assert torch.autograd.gradcheck(layer, arguments, fast_mode=parts[0].numel() > 24)


@pytest.mark.parametrize("wanted", subsets("input", "weight", "bias"))
@pytest.mark.parametrize("name", NORMS)
def test_every_subset_of_gradients(name, wanted, device, backend):
    gradcheck(NORMS[name], device, wanted)


@pytest.mark.parametrize("name", NORMS)
def test_every_form_on_every_instruction_set(name, device, isa):
    for form in FORMS:
        gradcheck(NORMS[name], device, "input+weight+bias", form)


@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize(
    ("name", "statistic"),
    [(name, s) for name in ("group, planes", "rows") for s in STATISTICS] + [("rows", "rms")],
)
def test_any_weight_with_any_statistic(name, statistic, weight, device, backend):
    gradcheck(replace(NORMS[name], statistic=statistic), device, "input+weight+bias", weight=weight)


@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize(
    ("slopes", "wanted"),
    [
        ([0.1, 0.6, -0.2, 0.3], "input+weight+bias+slope"),
        ([0.1, 0.6, -0.2, 0.3], "slope"),
        ([0.3], "input+slope"),
        ([0.3], "slope"),
        (None, "input+bias"),
    ],
    ids=str,
)
def test_fused_activation(slopes, wanted, arrange, device, backend):
    norm = Norm((3, 4, 19), 2, slope=0)
    gradcheck(norm, device, wanted, slopes=slopes, arrange=arrange)


@pytest.mark.parametrize("wanted", subsets("input", "weight", "bias"))
@pytest.mark.parametrize("name", ["group, planes", "short rows"])
def test_backward_allocates_only_what_is_asked_for(name, wanted):
    norm = NORMS[name]
    x, (weight, bias) = norm.sample("cpu"), norm.parameters("cpu")
    tensors = {"input": x, "weight": weight, "bias": bias}
    needed = [t for key, t in tensors.items() if t.requires_grad_(key in wanted).requires_grad]
    y, g = norm.ours(x, "complex", weight, bias), torch.ones_like(x)
    sizes = allocations(lambda: torch.autograd.grad(y, needed, g))
    of_gradients = [size for size in sizes if size in {t.nbytes for t in tensors.values()}]
    assert of_gradients == [t.nbytes for t in needed]
