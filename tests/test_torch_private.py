"""Pins what the package assumes about torch's private names, so that a change shows here."""

import os
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from complexnorm import _torch_private as private


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_transforms_and_tracing_are_detected():
    probes = (private.under_func_transform, private.under_forward_ad, private.is_jit_tracing)
    seen = []

    def look(x):
        seen.append([probe() for probe in probes])
        return x.sum()

    x = torch.ones(2)
    look(x)
    torch.func.grad(look)(x)
    with forward_ad.dual_level():
        look(x)
    torch.jit.trace(look, x, check_trace=False)
    assert seen == [[False] * 3, *torch.eye(3, dtype=torch.bool).tolist()]


@pytest.mark.parametrize("reentrant", [True, False])
def test_only_the_repeated_forward_is_a_recomputation(reentrant):
    seen = []

    def block(x):
        seen.append(private.is_recomputing())
        return x.sin()

    checkpoint(block, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    assert seen == [False, True]


@pytest.mark.parametrize("batched", [True, False])
def test_batched_gradients_are_detected(batched):
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda gradient: seen.append(private.is_batched_gradient(gradient)))
    torch.autograd.grad(y, x, torch.eye(2) if batched else x, is_grads_batched=batched)
    assert seen == [batched]


def test_views_are_told_apart():
    base = torch.ones(4, requires_grad=True).clone()
    assert private.view_base(base) is None
    assert private.view_base(base[:2]) is base
    assert not private.is_restricted_view(base[:2])
    assert private.is_restricted_view(base.chunk(2)[0])


def test_nothing_is_recorded_below_autograd():
    with private.below_autograd():
        assert (torch.ones(1, requires_grad=True) * 2).grad_fn is None


def test_bare_apply_records_the_function():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(private.bare_apply(Double)(x), x) == (2,)


def test_constant_function_is_run_rather_than_traced():
    @private.constant_when_compiled
    def untraceable():
        return len(os.listdir("/")) > 0

    step = torch.compile(lambda x: x + untraceable(), fullgraph=True, backend="eager")
    assert step(torch.zeros(())) == 1


def test_real_batch_norms_share_a_base():
    assert issubclass(torch.nn.BatchNorm1d, private.RealBatchNorm)
    assert issubclass(torch.nn.SyncBatchNorm, private.RealBatchNorm)


def test_process_groups_are_listed(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert private.process_groups() == [dist.group.WORLD]
    finally:
        dist.destroy_process_group()


def test_watch_sees_writes_and_holds_no_memory():
    x = torch.ones(3)
    was_written, storage = private.watch_for_writes(x), weakref.ref(x.untyped_storage())
    assert not was_written()
    x[0] = 2
    del x
    assert was_written()
    assert storage() is None


def test_hooks_compilation_and_persistence_of_a_module_are_seen():
    module = torch.nn.BatchNorm1d(2)
    assert not private.has_hooks(module)
    assert not private.is_compiled(module)
    assert private.is_persistent(module, "running_mean")
    module.register_forward_hook(print)
    module.compile(backend="eager")
    module.register_buffer("running_mean", torch.zeros(2), persistent=False)
    assert private.has_hooks(module)
    assert private.is_compiled(module)
    assert not private.is_persistent(module, "running_mean")
