"""A repeatable training step that touches every kernel."""

import torch

import complexnorm as cn
from tests.support import oracle


def training_step(shape, device, dtype=torch.complex64):
    """Returns the output, every gradient and the buffers."""
    norm = cn.ComplexBatchNorm(shape[1], activation=torch.nn.PReLU(shape[1]), device=device)
    oracle.randomize(norm.double())  # float64 state shows a change in the order of a sum
    x, g = (oracle.sample(shape, device, dtype, seed) for seed in (0, 1))
    y = norm(x.requires_grad_())
    return y.detach(), *torch.autograd.grad(y, (x, *norm.parameters()), g), *norm.buffers()


def allocations(action):
    """The sizes in bytes of what `action` asks of torch's CPU allocator."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        action()
    events = profile.profiler.kineto_results.events()
    return [event.nbytes() for event in events if event.name() == "[memory]" and event.nbytes() > 0]
