"""Choose what computes a digest on a device."""

from typing import NamedTuple

import torch

from .device import digest_on_device
from .slots import Page, Stream, working_on


class Job(NamedTuple):
    tensor: torch.Tensor
    offset: int
    slot: int


def launch(page: Page, stream: Stream, jobs: list[Job]) -> None:
    page.admit(stream)
    with working_on(stream):
        for job in jobs:
            page.slots[job.slot].copy_(digest_on_device(job.tensor, job.offset))
