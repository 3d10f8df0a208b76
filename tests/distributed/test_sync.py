"""A synchronised layer on several ranks is one layer on their joined batch.

Starting ranks takes seconds, so each test runs many checks on one set of them.
"""

import copy
import itertools
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import complexnorm as cn
from complexnorm._backends import loader
from complexnorm._core.collectives import GATHER, gather
from tests.support import oracle
from tests.support.bounds import assert_within_bounds
from tests.support.forms import FORMS, as_leaf, layout_of, map_parts, parts_of, to_complex, to_form
from tests.support.hard_cases import hard_cases
from tests.support.state import assert_state_equal, snapshot
from tests.support.watchers import WATCHERS, assert_as_in_eager_mode

from .ranks import joined, own_chunk, run_ranks, summed

CHUNKS = {
    2: [(1, 5), (0, 4), (4, 0), (1, 1), (0, 0)],
    3: [(7, 1, 1), (0, 2, 0)],
    4: [(2, 0, 5, 1), (0, 0, 0, 0)],
}


def check_chunks(x, sizes):
    norm = oracle.randomize(cn.SyncComplexBatchNorm(x.shape[1], momentum=None))
    before, g = snapshot(norm), oracle.sample(x.shape, seed=1) + 0.5
    mine = as_leaf(own_chunk(x, sizes))
    y = norm(mine)
    y.backward(own_chunk(g, sizes))
    found = (joined(y), joined(mine.grad), summed(norm.weight.grad), summed(norm.bias.grad))
    assert_within_bounds(found, x, norm.weight, norm.bias, norm.eps, g)
    if len(x) == 0:
        assert_state_equal(norm, before)
        return
    mean, cov = oracle.moments(x, correction=1)
    storable = cov.isfinite().flatten(1).all(1)
    assert norm.num_batches_tracked == storable.all()
    for name, exact in (("running_mean", mean), ("running_cov", cov)):
        oracle.assert_close(getattr(norm, name)[storable], exact[storable])
        assert torch.equal(getattr(norm, name)[~storable], before[name][~storable])


def check_uneven_chunks():
    world_size = dist.get_world_size()
    for sizes, length, gap in itertools.product(CHUNKS[world_size], (1, 70), (0, 1e4 - 3e3j)):
        offsets = gap * torch.arange(world_size).repeat_interleave(torch.tensor(sizes))
        check_chunks(oracle.sample((sum(sizes), 3, length)) + offsets[:, None, None], sizes)
    for _, x in hard_cases(big=False):
        if len(x) == 8:
            check_chunks(x, [9 - world_size] + [1] * (world_size - 1))


def check_lone_sample_gives_the_bias():
    norm = oracle.randomize(cn.SyncComplexBatchNorm(3))
    before = snapshot(norm)
    x = as_leaf(oracle.sample((int(dist.get_rank() == 1), 3)))
    y = norm(x)
    y.backward(torch.ones_like(y))
    assert torch.equal(torch.view_as_real(y), norm.bias.expand(len(x), 3, 2))
    assert x.grad.abs().le(1e-4).all()
    assert_state_equal(norm, before)


def check_options_and_needs():
    """Each rank wants other gradients, and there is one collective each way all the same."""
    sizes = CHUNKS[dist.get_world_size()][0]
    for turn, (form, whiten, inplace) in enumerate(itertools.product(FORMS, *[(True, False)] * 2)):
        options = {"whiten": whiten, "inplace": inplace, "layout": layout_of(form)}
        activation = nn.PReLU(3) if turn % 3 else None
        norm = cn.SyncComplexBatchNorm(3, dtype=torch.float64, activation=activation, **options)
        z, g = (oracle.sample((sum(sizes), 3, 2), "cpu", torch.complex128, s) for s in (0, 1))
        exact = oracle.layer_output(oracle.randomize(norm), z.requires_grad_())
        (dx,) = torch.autograd.grad(exact, z, g, retain_graph=True)
        parameters = list(norm.parameters())
        local = torch.autograd.grad(own_chunk(exact, sizes), parameters, own_chunk(g, sizes))

        wanted = (turn + dist.get_rank()) % (len(parameters) + 1)
        for index, parameter in enumerate(parameters):
            parameter.requires_grad_(index == wanted)
        x = to_form(own_chunk(z.detach(), sizes), form)
        x = as_leaf(x) if wanted == len(parameters) else x
        with (
            mock.patch.object(dist, GATHER, wraps=getattr(dist, GATHER)) as gathers,
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reductions,
        ):
            y = norm(map_parts(torch.clone, x))
            torch.autograd.backward(parts_of(y), parts_of(to_form(own_chunk(g, sizes), form)))
        assert (gathers.call_count, reductions.call_count) == (1, 1)
        oracle.assert_close(to_complex(y, form), own_chunk(exact, sizes), torch.float64)
        if wanted == len(parameters):
            found = to_complex(map_parts(lambda part: part.grad, x), form)
            oracle.assert_close(found, own_chunk(dx, sizes), torch.float64)
        else:
            oracle.assert_close(parameters[wanted].grad, local[wanted], torch.float64)


def check_eval_and_frozen_layers_work_alone():
    if dist.get_rank() != 0:
        return
    x = as_leaf(oracle.sample((4, 3)))
    for norm in (
        cn.SyncComplexBatchNorm(3).eval(),
        cn.SyncComplexBatchNorm(3, track_running_stats=False).eval(),
        cn.SyncComplexBatchNorm(3, use_global_stats=True),
    ):
        y = norm(x)
        y.abs().sum().backward()
        oracle.assert_close(y, oracle.layer_output(norm, x))


def check_higher_derivatives_are_refused():
    x = as_leaf(oracle.sample((4, 3)))
    loss = cn.SyncComplexBatchNorm(3)(x).abs().sum()
    with pytest.raises(RuntimeError, match="higher derivatives of a synchronised"):
        torch.autograd.grad(loss, x, create_graph=True)


def check_copies_keep_their_subgroup():
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    pair, place = divmod(dist.get_rank(), 2)
    norm = cn.convert_sync_batchnorm(cn.ComplexBatchNorm1d(3), pairs[pair])
    x = oracle.sample((6, 3), seed=pair)
    for twin in (norm, copy.deepcopy(norm), pickle.loads(pickle.dumps(norm))):
        assert twin.process_group is pairs[pair]
        oracle.assert_close(twin(x.chunk(2)[place]), oracle.layer_output(norm, x).chunk(2)[place])
    foreign = [None] * 4
    dist.all_gather_object(foreign, norm)
    with pytest.raises(RuntimeError, match="convert_sync_batchnorm"):
        foreign[3 - dist.get_rank()](x)


def check_gathering_stays_within_a_subgroup():
    alone, _ = dist.new_subgroups(1)
    mine = torch.full((3,), dist.get_rank())
    assert torch.equal(gather(mine, alone), mine[None])


class Doubling(cn.ComplexBatchNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def check_subclass_is_synchronised_and_reverted():
    sizes = [2] * dist.get_world_size()
    norm, x = cn.convert_sync_batchnorm(Doubling(3)), oracle.sample((sum(sizes), 3, 4))
    mine = own_chunk(x, sizes)
    oracle.assert_close(norm(mine), 2 * own_chunk(oracle.layer_output(norm, x), sizes))
    oracle.assert_close(cn.revert_sync_batchnorm(norm)(mine), 2 * oracle.layer_output(norm, mine))


def check_watchers_see_the_same_gradients():
    sizes = CHUNKS[dist.get_world_size()][0]
    x = own_chunk(oracle.sample((sum(sizes), 3, 4)), sizes)
    for watcher, inplace in itertools.product(WATCHERS.values(), (False, True)):
        norm = cn.SyncComplexBatchNorm(3, activation=nn.PReLU(), inplace=inplace)
        assert_as_in_eager_mode(watcher, oracle.randomize(norm), x)


def check_everything():
    check_gathering_stays_within_a_subgroup()
    check_subclass_is_synchronised_and_reverted()
    if dist.get_world_size() == 2:
        check_watchers_see_the_same_gradients()
    kernels, reference = loader._binaries, {"cpu": None}
    for binaries in (kernels, reference, reference if dist.get_rank() % 2 else kernels):
        with mock.patch.object(loader, "_binaries", binaries):
            check_uneven_chunks()
            check_lone_sample_gives_the_bias()
            check_options_and_needs()
            check_eval_and_frozen_layers_work_alone()
            check_higher_derivatives_are_refused()
    if dist.get_world_size() == 4:
        check_copies_keep_their_subgroup()


@pytest.mark.parametrize(
    "world_size", [n if n == 2 else pytest.param(n, marks=pytest.mark.integration) for n in CHUNKS]
)
def test_ranks_match_one_process(world_size, tmp_path):
    run_ranks(world_size, check_everything, tmp_path)
