"""What only a GPU can show: streams, graph capture, NCCL, a second card, and no hidden waiting.

On the CPU, streams and capture do nothing, so that a rehearsal runs all the rest of these tests.
"""

import copy

import pytest
import torch
import torch.distributed as dist

import complexnorm as cn
from benchmarks import graphs
from complexnorm._backends import loader
from complexnorm._core import collectives
from tests.support import binding, oracle
from tests.support.forms import channels_last

SHAPE = (4, 6, 129, 65)
every_order = pytest.mark.parametrize(
    "order", [torch.Tensor.contiguous, channels_last], ids=["planes", "columns"]
)


@pytest.fixture
def streams(device):
    return torch.get_device_module(device)


def keep_busy(device):
    """Occupy the current stream for about half a second."""
    if device.type == "cuda":
        torch.cuda._sleep(10**9)


def make_layer(device, **options):
    norm = cn.ComplexBatchNorm(
        SHAPE[1], momentum=None, activation=torch.nn.PReLU(), device=device, **options
    )
    return oracle.randomize(norm)


def batch(seed, device, order=torch.Tensor.contiguous):
    return [order(oracle.sample(SHAPE, device, seed=2 * seed + i)) for i in (0, 1)]


def step(norm, x, g, prepare=torch.clone):
    x = x.detach().requires_grad_()
    y = norm(prepare(x))
    return [y.detach(), *torch.autograd.grad(y, (x, *norm.parameters()), g), *norm.buffers()]


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def check_replays(replay, static, eager_step, order=torch.Tensor.contiguous):
    for seed in (1, 2, 3):
        given = batch(seed, static[0].device, order)
        for target, source in zip(static, given, strict=True):
            target.copy_(source)
        assert_same_bits(replay(), eager_step(given))


@every_order
def test_kernels_wait_their_turn_on_a_side_stream(order, device, streams):
    x, g = batch(0, device, order)
    norm, twin, late = make_layer(device), make_layer(device), torch.zeros_like(x)
    step(twin, x, g)
    expected = step(twin, x, g)
    streams.synchronize()
    with streams.stream(streams.Stream()):
        step(norm, x, g)  # the first call waits for the device, and so may cudaMalloc
        keep_busy(device)  # a kernel on any other stream would now read zeros
        found = step(norm, late.copy_(x), g)
    streams.synchronize()
    assert_same_bits(found, expected)


def test_streams_that_run_at_once_do_not_share_scratch(device, streams):
    batches = [batch(seed, device) for seed in range(4)]
    expected = [step(make_layer(device), *given)[:5] for given in batches]
    jobs = [(make_layer(device), given, streams.Stream()) for given in batches]
    streams.synchronize()
    found, rounds = [], 20 if device.type == "cuda" else 1
    for norm, given, stream in rounds * jobs:
        with streams.stream(stream):
            found.append(step(norm, *given)[:5])
    streams.synchronize()
    assert_same_bits(found, rounds * expected)


@every_order
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("waves", [False, True], ids=["at once", "in waves"])
def test_replayed_graph_trains_as_eager_steps_do(order, inplace, waves, device):
    norm, static = make_layer(device, inplace=inplace), batch(0, device, order)
    cn.scratch.reset_peak()
    graphs.warm_up(lambda: step(norm, *static), device)
    unlimited, eager = cn.scratch.stats()["peak"], copy.deepcopy(norm)

    cn.scratch.set_limit(unlimited // 2 if waves else None)
    cn.scratch.reset_peak()
    replay = graphs.capture(lambda: step(norm, *static), device)
    if device.type == "cuda":
        assert (cn.scratch.stats()["peak"] < unlimited) == waves
    cn.scratch.set_limit(None)

    check_replays(replay, static, lambda given: step(eager, *given), order)


LAYERS = {
    "batch": lambda: cn.ComplexBatchNorm(SHAPE[1]),
    "group": lambda: cn.ComplexGroupNorm(2, SHAPE[1]),
    "instance": lambda: cn.ComplexInstanceNorm(SHAPE[1], affine=True),
    "layer": lambda: cn.ComplexLayerNorm(SHAPE[-1]),
    "layer, in pieces": lambda: cn.ComplexLayerNorm(SHAPE[-2:]),
    "rms": lambda: cn.ComplexRMSNorm(SHAPE[-1]),
    "modReLU": lambda: cn.ModReLU(SHAPE[1]),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("with_fast_path", [True, False], ids=["fast path", "ops"])
@pytest.mark.parametrize("is_strided", [False, True], ids=["dense", "strided"])
def test_every_layer_can_be_captured(name, with_fast_path, is_strided, device, monkeypatch):
    norm, static = LAYERS[name]().to(device), batch(0, device)
    assert loader.load_fast_path(static[0].device) is not None
    if not with_fast_path:
        monkeypatch.setattr(loader, "fast_path", lambda *call: None)
        monkeypatch.setattr(loader, "fast_mod_relu", lambda *call: None)
    for parameter in norm.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)

    def prepare(x):
        return x.repeat_interleave(2, -1)[..., ::2] if is_strided else x

    graphs.warm_up(lambda: step(norm, *static, prepare), device)
    eager = copy.deepcopy(norm)
    replay = graphs.capture(lambda: step(norm, *static, prepare), device)
    check_replays(replay, static, lambda given: step(eager, *given, prepare))


@pytest.mark.parametrize("training", [True, False])
def test_a_step_never_waits_for_the_device(training, device):
    norm, given = make_layer(device).train(training), batch(0, device)
    step(norm, *given)
    keep_busy(device)
    step(norm, *given)
    assert device.type == "cpu" or not torch.cuda.current_stream().query()


def test_the_collectives_carry_what_the_kernels_give_them(device):
    """A layer skips them in a group of one rank, and NCCL wants a card for each rank."""
    x, g = batch(0, device)
    call = binding.call(x)
    y, statistics = binding.forward(call)
    dx = binding.backward(call, statistics, g, "input")
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        gathered = collectives.gather(binding.moments(x), dist.group.WORLD)
        found_y, statistics = binding.forward(call, gathered.flatten(0, 1))
        (sums,) = binding.backward(call, statistics, g, "sums")
        collectives.add_up(sums, dist.group.WORLD)
        found_dx = binding.backward(call, statistics, g, "input", all_sums=sums)
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close((found_y, found_dx), (y, dx))


def test_second_card_works_while_the_first_is_current(device):
    if device.type != "cuda" or torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    expected = step(make_layer("cuda:0"), *batch(0, "cuda:0"))
    with torch.cuda.device(0):
        found = step(make_layer("cuda:1"), *batch(0, "cuda:1"))
        assert torch.cuda.current_device() == 0
    assert_same_bits(found, expected)
