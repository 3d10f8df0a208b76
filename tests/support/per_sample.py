"""One call of a group, layer or RMS norm, by the package and by the definition."""

import math
from dataclasses import dataclass

import torch

from complexnorm import ops

from . import oracle
from .forms import as_leaf, layout_of, parts_of, to_complex, to_form

STATISTICS = ("whiten", "split", "circular")
WEIGHTS = ("matrix", "diagonal", "gain")


@dataclass(frozen=True)
class Norm:
    shape: tuple[int, ...]  # of the complex input
    groups: int | None = None  # without them, it normalises the last `axes`
    axes: int = 1
    statistic: str = "whiten"  # or "rms", without groups
    slope: float | None = None
    eps: float = 1e-5

    @property
    def dim(self):
        """The first axis that has parameters, which is also that of the halves."""
        return 1 if self.groups else len(self.shape) - self.axes

    @property
    def parameter_shape(self):
        return self.shape[1:2] if self.groups else self.shape[self.dim :]

    def parameters(self, device, dtype=torch.float32, weight="matrix"):
        shape = self.parameter_shape
        state = oracle.random_state(math.prod(shape), device, dtype)
        matrices = state["weight"].unflatten(0, shape)
        weights = {
            "matrix": matrices,
            "diagonal": matrices.diagonal(0, -2, -1),
            "gain": matrices[..., 0, 0],
        }
        tensors = weights[weight].clone(), state["bias"].unflatten(0, shape)
        return as_leaf(tensors[:1] if self.statistic == "rms" else tensors)

    def sample(self, device, form="complex", dtype=torch.float32, seed=0):
        z = oracle.sample(self.shape, device, torch.complex128, seed)
        return to_form(z, form, dtype, self.dim)

    def ours(self, x, form, *parameters, slope=None):
        options = {"eps": self.eps, "layout": layout_of(form)}
        if self.statistic == "rms":
            return ops.complex_rms_norm(x, self.parameter_shape, *parameters, **options)
        options.update(whiten=self.statistic != "split", circular=self.statistic == "circular")
        if not self.groups:
            return ops.complex_layer_norm(x, self.parameter_shape, *parameters, **options)
        options["negative_slope"] = self.slope if slope is None else slope
        return ops.complex_group_norm(x, self.groups, *parameters, **options)

    def exact(self, z, weight=None, bias=None):
        """Without the activation, in float64 on the CPU."""
        x = torch.view_as_real(z.cpu().to(torch.complex128))
        count = self.shape[0] * self.groups if self.groups else math.prod(self.shape[: self.dim])
        sets = x.reshape(count, -1, 2)
        if self.statistic != "rms":
            sets = sets - sets.mean(1, keepdim=True)
        cov = sets.mT @ sets / sets.shape[1]
        y = (sets @ oracle.whitening_of(cov, self.eps, self.statistic)).reshape(x.shape)
        spread = (*self.parameter_shape, *[1] * (len(self.shape) - 2 if self.groups else 0), 2)
        if weight is not None:
            matrices = oracle.as_matrices(weight.cpu().double(), len(self.parameter_shape))
            y = (matrices.reshape(*spread, 2) * y.unsqueeze(-2)).sum(-1)
        if bias is not None:
            y = y + bias.cpu().double().reshape(spread)
        return torch.view_as_complex(y.contiguous())

    def step(self, x, g, form, parameters):
        """The output, the input's gradient, and those of the parameters."""
        x = as_leaf(x)
        y = self.ours(x, form, *parameters)
        assert [part.dtype for part in parts_of(y)] == [part.dtype for part in parts_of(x)]
        gradients = torch.autograd.grad(parts_of(y), (*parts_of(x), *parameters), parts_of(g))
        parts = len(parts_of(x))
        dx = gradients[:2] if form == "pair" else gradients[0]
        y, dx = (to_complex(t, form, self.dim).detach() for t in (y, dx))
        return y, dx, *gradients[parts:]

    def check(self, x, g, form, dtype=torch.float32, weight="matrix", slack=1):
        """x and g are in `form`, with any strides."""
        device, real = parts_of(x)[0].device, torch.promote_types(dtype, torch.float32)
        parameters = self.parameters(device, real, weight) if weight else ()
        y, dx, *gradients = self.step(x, g, form, parameters)

        z, gz = (to_complex(t, form, self.dim).detach().cpu() for t in (x, g))
        exact = torch.view_as_real(self.exact(z.requires_grad_(), *parameters))
        if self.slope is not None:  # rounding may put a value on the other side of zero
            exact = torch.where(torch.view_as_real(y).cpu() > 0, exact, self.slope * exact)
        exact = torch.view_as_complex(exact)
        exact_dx, *expected = torch.autograd.grad(exact, (z, *parameters), gz)
        oracle.assert_close(y, exact, dtype, slack)
        oracle.assert_close(dx, exact_dx, dtype, slack)
        terms = z.numel() / math.prod(self.parameter_shape)  # sums err in proportion to these
        for found, value in zip(gradients, expected, strict=True):
            oracle.assert_close(found / terms, value / terms, real, slack)

    def check_sample(self, device, form="complex", dtype=torch.float32, arrange=None, **options):
        if form == "complex" and dtype.itemsize == 2:
            form = "last"  # the same memory
        x, g = (oracle.sample(self.shape, device, torch.complex128, seed) for seed in (0, 1))
        x, g = (to_form(arrange(z) if arrange else z, form, dtype, self.dim) for z in (x, g))
        self.check(x, g, form, dtype, **options)
