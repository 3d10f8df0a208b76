"""What only a GPU can show: streams, graph capture, a second card, and no hidden waiting."""

import contextlib
import copy

import pytest
import torch

import complexnorm as cn
from complexnorm._backends import loader
from tests.support import oracle
from tests.support.forms import channels_last

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SHAPE = (4, 6, 129, 65)
every_order = pytest.mark.parametrize(
    "order", [torch.Tensor.contiguous, channels_last], ids=["planes", "columns"]
)


def make_layer(device="cuda", **options):
    norm = cn.ComplexBatchNorm(
        SHAPE[1], momentum=None, activation=torch.nn.PReLU(), device=device, **options
    )
    return oracle.randomize(norm)


def batch(seed, order=torch.Tensor.contiguous, device="cuda"):
    return [order(oracle.sample(SHAPE, device, seed=2 * seed + i)) for i in (0, 1)]


def step(norm, x, g):
    x = x.detach().requires_grad_()
    y = norm(x.clone())
    return [y.detach(), *torch.autograd.grad(y, (x, *norm.parameters()), g), *norm.buffers()]


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


@contextlib.contextmanager
def side_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def check_replays(graph, static, results, eager_step, order=torch.Tensor.contiguous):
    for seed in (1, 2, 3):
        given = batch(seed, order)
        for target, source in zip(static, given, strict=True):
            target.copy_(source)
        graph.replay()
        assert_same_bits(results, eager_step(given))


@every_order
def test_kernels_wait_their_turn_on_a_side_stream(order):
    x, g = batch(0, order)
    expected = step(make_layer(), x, g)
    norm, late = make_layer(), torch.zeros_like(x)
    with side_stream():
        step(make_layer(), x, g)  # fills this stream's cache, since cudaMalloc may wait
        torch.cuda._sleep(10**9)  # a kernel on any other stream would now read zeros
        found = step(norm, late.copy_(x), g)
    assert_same_bits(found, expected)


def test_streams_that_run_at_once_do_not_share_scratch():
    batches = [batch(seed) for seed in range(4)]
    expected = [step(make_layer(), *given)[:5] for given in batches]
    layers, streams = [make_layer() for _ in batches], [torch.cuda.Stream() for _ in batches]
    torch.cuda.synchronize()
    found = []
    for norm, given, stream in 20 * list(zip(layers, batches, streams, strict=True)):
        with torch.cuda.stream(stream):
            found.append(step(norm, *given)[:5])
    torch.cuda.synchronize()
    assert_same_bits(found, 20 * expected)


@every_order
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("waves", [False, True], ids=["at once", "in waves"])
def test_replayed_graph_trains_as_eager_steps_do(order, inplace, waves):
    norm, static = make_layer(inplace=inplace), batch(0, order)
    cn.scratch.reset_peak()
    with side_stream():
        step(norm, *static)
    unlimited = cn.scratch.stats()["peak"]
    eager, graph = copy.deepcopy(norm), torch.cuda.CUDAGraph()

    cn.scratch.set_limit(unlimited // 2 if waves else None)
    cn.scratch.reset_peak()
    with torch.cuda.graph(graph):
        results = step(norm, *static)
    assert (cn.scratch.stats()["peak"] < unlimited) == waves
    cn.scratch.set_limit(None)

    check_replays(graph, static, results, lambda given: step(eager, *given), order)


LAYERS = {
    "batch": lambda: cn.ComplexBatchNorm(SHAPE[1]),
    "group": lambda: cn.ComplexGroupNorm(2, SHAPE[1]),
    "instance": lambda: cn.ComplexInstanceNorm(SHAPE[1], affine=True),
    "layer": lambda: cn.ComplexLayerNorm(SHAPE[-1]),
    "layer, in pieces": lambda: cn.ComplexLayerNorm(SHAPE[-2:]),
    "rms": lambda: cn.ComplexRMSNorm(SHAPE[-1]),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("with_fast_path", [True, False], ids=["fast path", "ops"])
@pytest.mark.parametrize("is_strided", [False, True], ids=["dense", "strided"])
def test_every_norm_can_be_captured(name, with_fast_path, is_strided, monkeypatch):
    assert loader.load_fast_path(torch.device("cuda", 0)) is not None
    if not with_fast_path:
        monkeypatch.setattr(loader, "fast_path", lambda *call: None)
    norm, static = oracle.randomize(LAYERS[name]().cuda()), batch(0)

    def run(norm, x, g):
        x = x.detach().requires_grad_()
        y = norm(x.repeat_interleave(2, -1)[..., ::2] if is_strided else x)
        return [y.detach(), *torch.autograd.grad(y, (x, *norm.parameters()), g), *norm.buffers()]

    with side_stream():
        run(norm, *static)
    eager, graph = copy.deepcopy(norm), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(norm, *static)
    check_replays(graph, static, results, lambda given: run(eager, *given))


@pytest.mark.parametrize("training", [True, False])
def test_a_step_never_waits_for_the_device(training):
    norm, given = make_layer().train(training), batch(0)
    step(norm, *given)
    torch.cuda._sleep(2 * 10**9)
    step(norm, *given)
    assert not torch.cuda.current_stream().query()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_second_card_works_while_the_first_is_current():
    expected = step(make_layer("cuda:0"), *batch(0, device="cuda:0"))
    with torch.cuda.device(0):
        found = step(make_layer("cuda:1"), *batch(0, device="cuda:1"))
        assert torch.cuda.current_device() == 0
    assert_same_bits(found, expected)
