"""Evidence for the cause of a divergence: generators, settings, and the run's fingerprint."""

import array
import random
import sys
from typing import Any

import numpy as np
import torch

from tracetui.trace.metadata import Fingerprint
from tracetui.trace.vocabulary import SlotName, ValueType

from ..buffer.records import OpenSlot, value_slot
from ..interruptions import ignoring_failure
from ..tensors.digest.host import digest_memory
from ..tensors.reading import hashed, read_value
from . import process
from .flags import SETTINGS, flags
from .machine import cuda_is_up, is_capturing_graph, machine, read_all


def fingerprint() -> Fingerprint:
    """What can be read as a run starts. The fingerprint probe adds the rest."""
    found: Fingerprint = {}
    for read in flags, machine, process.environment, _seeds, process.describe_mode:
        with ignoring_failure():
            found |= read()
    return found


def _seeds() -> Fingerprint:
    numpy = {True: "seeded", False: "unseeded", None: None}[process.numpy_is_seeded()]
    return {"seed.torch": torch.initial_seed(), "seed.numpy": numpy}


def settings() -> list[OpenSlot]:
    return [read_value(key, value) for key, value in read_all(SETTINGS).items()]


def generator_state(name: str, generators: list[torch.Generator]) -> OpenSlot:
    total = 0
    for generator in generators:
        state = generator.get_state()
        total = (total * 3 + digest_memory(state.data_ptr(), 1, (state.numel(),), ())) % 2**64
    return value_slot(name, ValueType.HASH, digest=total)


def default_generators() -> list[torch.Generator]:
    if cuda_is_up() and not is_capturing_graph():
        return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]
    return [torch.default_generator]


def rng_states() -> list[OpenSlot]:
    python_state = array.array("I", random.getstate()[1])
    states = [
        generator_state(SlotName.TORCH_RNG, default_generators()),
        hashed(SlotName.PYTHON_RNG, python_state.tobytes()),
    ]
    if "numpy.random" in sys.modules:
        state: Any = np.random.get_state(legacy=False)["state"]
        state_bytes = b"".join(np.asarray(part).tobytes() for part in state.values())
        states.append(hashed(SlotName.NUMPY_RNG, state_bytes))
    return states
