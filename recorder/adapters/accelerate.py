"""Hugging Face Accelerate."""

from . import Adapter, Prefetcher

ADAPTER = Adapter(
    optimizer_wrappers=("accelerate",),
    prefetchers=[
        Prefetcher(
            "accelerate.data_loader",
            name,
            is_generator=True,
            is_spent=lambda loader: loader.end_of_dataloader,
        )
        for name in ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader")
    ],
    internal_paths=("accelerate/",),
)
