"""The processes that train together: this one alone, or all that torchrun started."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Worker:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the one process that prints and writes."""
        return self.rank == 0


@contextmanager
def join_workers() -> Iterator[Worker]:
    """Picks this process's device and, under torchrun, holds the process group open."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if not dist.is_torchelastic_launched():
        yield Worker(device)
        return

    if os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]:
        # On one machine, stay on loopback (interface 1) wherever the host name may point.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Worker(device, dist.get_rank(), dist.get_world_size())
        # torchrun stops everyone once one process exits with an error, so let the leader finish.
        dist.barrier()
    finally:
        dist.destroy_process_group()
