"""The statistics that --stats adds to each tensor's digest."""

import numpy as np
import torch
from numpy.typing import NDArray

from tracetui.trace.records import STATISTICS

from ..buffer.records import Payload
from ..torch_compat import eager as private

CHUNK_ELEMENTS = 1 << 22


def measure(tensor: torch.Tensor) -> Payload | None:
    """The values of `STATISTICS`. None for a dtype that torch stores but cannot compute with."""
    with private.unobserved():
        squares, largest, nans, infs = torch.zeros(4, dtype=torch.float64, device=tensor.device)
        for chunk in torch.split(tensor.reshape(-1), CHUNK_ELEMENTS) if tensor.numel() else ():
            try:
                sizes = chunk.to(torch.complex128 if chunk.is_complex() else torch.float64).abs()
            except (NotImplementedError, RuntimeError):
                return None
            nans, infs = nans + sizes.isnan().sum(), infs + sizes.isinf().sum()
            sizes.nan_to_num_(nan=0.0, posinf=0.0)
            largest = torch.maximum(largest, sizes.max())
            squares = squares + sizes.square_().sum()
        stats = torch.stack([squares.sqrt(), largest, nans, infs])
        return stats.tolist() if stats.is_cpu else stats


def stats_table(rows: list[Payload | None]) -> NDArray[np.float64] | None:
    """The payload column as an array, with NaN where a slot has none. None if no slot has."""
    if set(map(type, rows)) <= {type(None)}:
        return None
    found = np.full((len(rows), len(STATISTICS)), np.nan)
    on_devices: dict[torch.device, dict[int, torch.Tensor]] = {}
    for at, row in enumerate(rows):
        if isinstance(row, torch.Tensor):
            on_devices.setdefault(row.device, {})[at] = row
        elif row is not None:
            found[at] = row
    for device, pending in on_devices.items():
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # they may come from several streams
        with private.unobserved():
            found[list(pending)] = torch.stack(list(pending.values())).tolist()
    return found
