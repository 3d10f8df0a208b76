"""Pins what the package assumes about torch's private names, so that a change shows here."""

import os
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from complexnorm._core import torch_private as private
from tests.support.watchers import LoggingDispatchMode, LoggingFunctionMode, needs_torchscript


def test_transforms_are_detected():
    probes = (private.under_func_transform, private.under_forward_ad)
    seen = []

    def look(x):
        seen.append([probe() for probe in probes])
        return x.sum()

    x = torch.ones(2)
    look(x)
    torch.func.grad(look)(x)
    with forward_ad.dual_level():
        look(x)
    assert seen == [[False, False], [True, False], [False, True]]


def test_views_can_go_untracked():
    x = torch.ones(2, requires_grad=True)
    with private.without_view_tracking():
        view = x[0]
    assert private.base_of(view) is view
    assert not view.requires_grad


@needs_torchscript
def test_jit_tracing_is_detected():
    seen = [private.is_jit_tracing()]
    torch.jit.trace(
        lambda x: seen.append(private.is_jit_tracing()) or x + 1, torch.ones(1), check_trace=False
    )
    assert seen == [False, True]


@needs_torchscript
def test_a_paused_trace_records_a_constant():
    def add_sine(x):
        with private.paused_jit_trace():
            sine = torch.ones(1).sin()
        return x + sine

    graph = str(torch.jit.trace(add_sine, torch.ones(1)).graph)
    assert "aten::add" in graph
    assert "aten::sin" not in graph


@pytest.mark.parametrize("mode", [LoggingDispatchMode, LoggingFunctionMode])
def test_modes_count_as_watching_unless_hidden_from_but_the_default_device_does_not(mode):
    with torch.device("cpu"):
        assert not private.under_mode()
        with mode() as log:
            assert private.under_mode()
            with private.hidden_from_modes():
                torch.ones(1).sin()
    assert not log.ops


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_and_fake_tensors_are_detected(pre_dispatch):
    def look(x):
        seen.append((private.under_make_fx(), private.is_fake(x)))
        return x + 1

    seen = []
    look(torch.ones(1))
    make_fx(look, tracing_mode="fake", pre_dispatch=pre_dispatch)(torch.ones(1))
    assert seen == [(False, False), (True, True)]


def test_saved_tensor_hooks_are_detected():
    assert not private.under_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert private.under_saved_tensor_hooks()


def test_zeros_without_memory_are_detected():
    assert private.is_zero_tensor(torch._efficientzerotensor(2))
    assert not private.is_zero_tensor(torch.zeros(2))


def test_torch_compile_is_detected_below_autograd():
    seen = [private.under_torch_compile()]

    def backend(graph, inputs):
        seen.append(private.under_torch_compile())
        return graph

    torch.compile(torch.sin, backend=backend)(torch.ones(1))
    assert seen == [False, True]


@pytest.mark.parametrize("strict", [True, False])
def test_export_is_told_from_compilation(strict):
    class Probe(torch.nn.Module):
        def forward(self, x):
            return x + private.is_exporting()

    x = torch.zeros(1)
    assert torch.compile(Probe(), backend="eager", fullgraph=True)(x) == 0
    assert torch.export.export(Probe(), (x,), strict=strict).module()(x) == 1


@pytest.mark.parametrize("reentrant", [True, False])
def test_only_the_repeated_forward_is_a_recomputation(reentrant):
    seen = []

    def block(x):
        seen.append(private.is_repeat())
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
    assert private.base_of(base) is base
    assert private.base_of(base[:2]) is base
    assert not private.is_restricted_view(base[:2])
    assert private.is_restricted_view(base.chunk(2)[0])


def test_nothing_is_recorded_below_autograd():
    with private.below_autograd():
        assert (torch.ones(1, requires_grad=True) * 2).grad_fn is None


def test_autograd_can_be_turned_off_unseen():
    with LoggingFunctionMode() as log, private.unrecorded_no_grad():
        assert not torch.is_grad_enabled()
    assert torch.is_grad_enabled()
    assert not log.ops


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
        assert private.process_group_named(dist.group.WORLD.group_name) is dist.group.WORLD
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


def test_hooks_of_a_module_are_seen():
    module = torch.nn.BatchNorm1d(2)
    assert private.call_is_only_forward(module)
    module.register_forward_hook(print)
    assert not private.call_is_only_forward(module)
