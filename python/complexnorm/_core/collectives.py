"""The two collectives of a synchronised layer, and its hold on a process group."""

import torch.distributed as dist
from torch import Tensor

from .torch_private import process_groups

# Newer versions of torch have renamed it, and warn of the old name.
GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


def gather(local: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Stack every rank's tensor."""
    gathered = local.new_empty((dist.get_world_size(group), *local.shape))
    # Given a list of tensors instead, NCCL would launch a copy for each rank.
    getattr(dist, GATHER)(gathered.view(-1), local.reshape(-1), group)
    return gathered


def add_up(local: Tensor, group: dist.ProcessGroup) -> None:
    dist.all_reduce(local, group=group)


class GroupHandle:
    """Lets a module that holds a process group be copied and pickled, which a group cannot be.

    Copies share the group. A pickle keeps its ranks, and finds the group of those ranks on use.
    """

    def __init__(self, group: dist.ProcessGroup | None, ranks: list[int] | None = None) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"process_group must be None or a group that this rank belongs to, got {group!r}"
            )
        self._group = group
        self._ranks = ranks if group is None else dist.get_process_group_ranks(group)

    def __deepcopy__(self, memo: dict[int, object]) -> "GroupHandle":
        return self

    def __reduce__(self) -> tuple[type["GroupHandle"], tuple[None, list[int] | None]]:
        return GroupHandle, (None, self._ranks)

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The group that was given; None stands for the default one."""
        if self._group is None and self._ranks is not None and dist.is_initialized():
            self._group = self._find_group()
        return self._group

    def group_to_sync_with(self) -> dist.ProcessGroup | None:
        """The group to communicate in, or None where there is nobody to talk to."""
        if not (dist.is_available() and dist.is_initialized()):
            return None
        group = self.group or dist.group.WORLD
        return group if dist.get_world_size(group) > 1 else None

    def _find_group(self) -> dist.ProcessGroup:
        for group in process_groups():
            if dist.get_process_group_ranks(group) == self._ranks:
                return group
        raise RuntimeError(
            f"This layer was pickled with a process group of ranks {self._ranks}, and this process "
            "is in no such group. Call complexnorm.convert_sync_batchnorm(model, group)."
        )
