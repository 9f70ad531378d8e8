"""What kind of process this is: the command's own, a child of it, or a worker of a loader."""

import math
import multiprocessing
import os
import sys
import time
import traceback
from dataclasses import dataclass, field

import torch

from tracetui.job import launchers
from tracetui.job.secrets import mask_command
from tracetui.trace.metadata import ProcessLaunch

from ..fingerprint.machine import group_is_up

LOADER_MODULES = ("torch.utils.data.", "torchdata.")
POOL_MODULES = ("multiprocessing.pool", "concurrent.futures.process")


def is_called_from(modules: tuple[str, ...]) -> bool:
    # A forked child still has the frames of the call that forked.
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(str(each.f_globals.get("__name__")).startswith(modules) for each in frames)


def is_pool_task() -> bool:
    return multiprocessing.parent_process() is not None and is_called_from(POOL_MODULES)


def is_loader_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def _process_group() -> object:
    return torch.distributed.group.WORLD if group_is_up() else None


@dataclass(frozen=True)
class Process:
    """This process's start, and its relation to its parent."""

    started: float = field(default_factory=lambda: launchers.process_began() or time.time())
    is_forked: bool = False
    first_place: tuple[int, int] = field(default_factory=lambda: launchers.place(os.environ))
    parent_group: int | None = None  # the id of the process group that a fork left here

    @classmethod
    def forked(cls, at: float) -> "Process":
        group = _process_group()
        return cls(at, is_forked=True, parent_group=None if group is None else id(group))

    @property
    def is_child(self) -> bool:
        return self.is_forked or multiprocessing.parent_process() is not None

    def place_in_group(self) -> tuple[int, int] | None:
        """The rank and world size, if the process has a process group of its own."""
        if (group := _process_group()) is None or id(group) == self.parent_group:
            return None
        return torch.distributed.get_rank(), torch.distributed.get_world_size()

    def place_by_launcher(self) -> tuple[int, int]:
        # The variables that a child inherits give its parent's rank, and not its own.
        place = launchers.place(os.environ)
        return (0, 1) if self.is_child and place == self.first_place else place

    def launch(self, job: launchers.JobContext, world_size: int) -> ProcessLaunch:
        # What multiprocessing starts Python with names its pipes, and it restores `sys.argv`.
        is_spawned = "--multiprocessing-fork" in sys.orig_argv or "-c" in sys.orig_argv[1:3]
        arguments = sys.argv if self.is_child and is_spawned else sys.orig_argv[1:]
        return ProcessLaunch(
            job.id,
            mask_command([str(each) for each in arguments]),
            self.started,
            time.time(),
            self.is_child,
            os.environ.get("MASTER_PORT", "") if world_size > 1 else "",
            job.restarts,
            job.since if math.isfinite(job.since) else 0.0,
        )
