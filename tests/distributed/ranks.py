"""Runs a function on several ranks, over gloo on loopback."""

import datetime
import os
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

SECONDS = 240


def _rank_main(rank, world_size, store, function):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=SECONDS / 2)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size, rank)
    function()
    dist.barrier()
    dist.destroy_process_group()


def run_ranks(world_size, function, tmp_path):
    """A failed assertion on any rank fails the test, and so does a hang."""
    arguments = (world_size, tmp_path / "store", function)
    context = mp.start_processes(_rank_main, arguments, world_size, join=False)
    deadline = time.monotonic() + SECONDS
    try:
        while not context.join(1):
            assert time.monotonic() < deadline, "the ranks hang"
    finally:
        for process in context.processes:
            process.kill()


def own_chunk(tensor, sizes):
    return tensor.split(list(sizes))[dist.get_rank()]


def summed(tensor):
    total = tensor.clone()
    dist.all_reduce(total)
    return total


def joined(tensor):
    chunks = [None] * dist.get_world_size()
    dist.all_gather_object(chunks, tensor.detach())
    return torch.cat(chunks)
