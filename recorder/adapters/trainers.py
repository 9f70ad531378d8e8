"""What the recorder knows of other people's training loops. It imports none of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

LIGHTNING = ("lightning.pytorch", "pytorch_lightning")

# Their frames say what the trainer does on every run, and not what this script asked of it.
PLUMBING = (
    "accelerate/",
    "lightning/",
    "lightning_fabric/",
    "lightning_utilities/",
    "pytorch_lightning/",
    "torchmetrics/",
    "tqdm/",
    "transformers/modeling_layers.py",
    "transformers/trainer",
    "transformers/utils/",
    "typing_extensions.py",  # around PyTorch's deprecated functions
)
# The attribute that holds what a trainer's module wraps.
MODULE_WRAPPERS = {"_FabricModule": "_forward_module"}
OPTIMIZER_WRAPPERS = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")


class Prefetcher(NamedTuple):
    """A loader that draws from a DataLoader ahead of the batch that it hands over."""

    module: str
    name: str
    is_spent: Callable[[Any], bool]  # asked once it has handed over a batch


# Their __iter__ is a generator.
GENERATING = [
    Prefetcher("accelerate.data_loader", name, lambda loader: loader.end_of_dataloader)
    for name in ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader")
]
# They are iterators of (batch, index, loader's index), and run ahead only without a `length`.
FETCHERS = [
    Prefetcher(
        f"{package}.loops.fetchers",
        "_PrefetchDataFetcher",
        lambda fetcher: fetcher.done and not fetcher.batches,
    )
    for package in LIGHTNING
]


def real_optimizer(optimizer: Any) -> Any:
    """The optimizer that steps, inside a trainer's wrapper."""
    while any(kind.__module__.startswith(OPTIMIZER_WRAPPERS) for kind in type(optimizer).__mro__):
        inner = getattr(optimizer, "optimizer", optimizer)
        if inner is optimizer:
            break
        optimizer = inner
    return optimizer
