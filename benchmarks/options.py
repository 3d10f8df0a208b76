"""Times the layers' options against the same work done by hand, on chosen and on random cases."""

import argparse
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import complexnorm as cn

from . import report, sweep
from .timing import Step, measure, use_warm_memory

Function = Callable[[Any], Any]
_TINY = (2, 16, 8, 8)
_ACTIVATIONS = ("ReLU", "LeakyReLU", "PReLU", "GELU", "SiLU", "ModReLU")
_OPTIONS = (*_ACTIVATIONS, "in place", "frozen", "circular", "split")


class Case(NamedTuple):
    norm: str  # "batch", "group", or "none" for a modReLU alone
    option: str
    shape: tuple[int, ...]
    form: str = "complex"
    is_channels_last: bool = False
    groups: int = 1


CHOSEN = [
    Case("group", "ReLU", (1024, 256), groups=8),
    Case("group", "ReLU", (64, 256, 2, 2), is_channels_last=True, groups=8),
    Case("batch", "GELU", (8, 32, 32, 32), is_channels_last=True),
    Case("batch", "GELU", (8, 32, 32, 32), "halves"),
    Case("batch", "SiLU", (8, 32, 32, 32), "pair"),
    Case("batch", "in place", _TINY),
    Case("none", "ModReLU", _TINY),
    Case("none", "ModReLU", (32768, 4), "halves"),
]


def drawn(seed: int, count: int) -> Iterator[Case]:
    """Give the shapes of the sweep an option and a form. Layer norms have no such options."""
    generator = random.Random(seed)
    for each in sweep.cases(seed, count):
        if each.norm in ("batch", "group"):
            option = generator.choice(
                _OPTIONS if each.norm == "batch" else (*_ACTIVATIONS, "circular", "split")
            )
            form = generator.choice(("complex", "halves", "last", "pair"))
            yield Case(each.norm, option, each.shape, form, each.channels_last, each.groups)


def _on_values(activation: nn.Module, case: Case) -> Function:
    """Apply a real activation as a careful user would: in the order of memory."""
    if case.form == "pair":
        return lambda x: tuple(map(activation, x))
    if case.form != "complex":
        return activation
    source, target = (1, -1) if case.is_channels_last else (1, 1)
    return lambda z: torch.view_as_complex(
        activation(torch.view_as_real(z.movedim(source, target)))
    ).movedim(target, source)


def contenders(case: Case, training: bool) -> tuple[Function, Function]:
    """Return the layer with the option, and what the user would write without it."""
    layout = case.form if case.form in ("halves", "last") else None

    def norm(**options: Any) -> nn.Module:
        if case.norm == "batch":
            return cn.ComplexBatchNorm(case.shape[1], layout=layout, **options).train(training)
        return cn.ComplexGroupNorm(case.groups, case.shape[1], layout=layout, **options)

    if case.norm == "none":
        return cn.ModReLU(init=-0.5, layout=layout), nn.PReLU()
    if case.option == "frozen":
        return norm(use_global_stats=True), norm().eval()
    if case.option not in _ACTIVATIONS:
        setting = {
            "in place": {"inplace": True},
            "circular": {"circular": True},
            "split": {"whiten": False},
        }
        return norm(**setting[case.option]), norm()
    plain = norm()
    activation = (
        cn.ModReLU(init=-0.5, layout=layout)
        if case.option == "ModReLU"
        else getattr(nn, case.option)()
    )
    after = activation if case.option == "ModReLU" else _on_values(activation, case)
    return norm(activation=activation), lambda x: after(plain(x))


def _sample(case: Case) -> tuple[Tensor, ...]:
    memory_format = torch.channels_last if case.is_channels_last else torch.contiguous_format
    z = torch.randn(case.shape, dtype=torch.complex64).contiguous(memory_format=memory_format)
    if case.form == "pair":
        return z.real.clone(), z.imag.clone()
    if case.form == "halves":
        return (torch.cat([z.real, z.imag], 1).contiguous(memory_format=memory_format),)
    return (torch.view_as_real(z) if case.form == "last" else z,)


def _timed(function: Function, case: Case, training: bool) -> Step:
    x, g = [part.requires_grad_() for part in _sample(case)], _sample(case)
    learned = list(function.parameters()) if isinstance(function, nn.Module) else []

    def forward() -> Any:
        # A step in place needs an input that it may overwrite, so both sides then pay for a clone.
        parts = [part.clone() for part in x] if case.option == "in place" else x
        return function(tuple(parts) if len(parts) == 2 else parts[0])

    def step() -> None:
        torch.autograd.backward(forward(), g)
        for leaf in (*x, *learned):
            leaf.grad = None

    return step if training else torch.no_grad()(forward)


def speed_ups(case: Case) -> list[float]:
    """Return the speed of the option over the work by hand, in a step and in eval."""
    result = []
    # torch's PReLU takes the same bytes as real values.
    real = case._replace(form="last") if case.norm == "none" and case.form == "complex" else case
    for training in (True, False):
        ours, by_hand = contenders(case, training)
        steps = {"ours": _timed(ours, case, training), "by hand": _timed(by_hand, real, training)}
        times = measure(steps, 0.1, 0.005)
        result.append(times["by hand"].median / times["ours"].median)
    return result


def table(title: str, results: list[tuple[Case, list[float]]]) -> str:
    rows = []
    for case, ratios in results:
        words = [
            case.norm,
            f"in {case.groups}" * (case.norm == "group"),
            str(case.shape),
            case.form,
            "channels last" * case.is_channels_last,
        ]
        rows.append(
            [" ".join(filter(None, words)), case.option, *(f"{ratio:.2f}" for ratio in ratios)]
        )
    return report.markdown([title, "Option", "Step", "Eval"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.options", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=120)
    arguments = parser.parse_args()
    use_warm_memory()
    print(table("Chosen cases", [(case, speed_ups(case)) for case in CHOSEN]))
    results = [(case, speed_ups(case)) for case in drawn(arguments.seed, arguments.count)]
    results.sort(key=lambda result: min(result[1]))
    print(f"\n{table(f'The worst of {len(results)} random cases', results[:10])}")


if __name__ == "__main__":
    main()
