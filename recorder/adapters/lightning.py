"""Lightning's Trainer and Fabric, under each of their package names."""

from . import Adapter, Prefetcher

_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning")

ADAPTER = Adapter(
    optimizer_wrappers=_PACKAGES,
    module_wrappers={"_FabricModule": "_forward_module"},
    prefetchers=[
        Prefetcher(
            f"{package}.loops.fetchers",
            "_PrefetchDataFetcher",
            is_generator=False,
            is_spent=lambda fetcher: fetcher.done and not fetcher.batches,
            runs_ahead=lambda fetcher: getattr(fetcher, "length", 0) is None,
            # It gives (batch, index, loader's index).
            batch_in=lambda item: item[0] if type(item) is tuple and len(item) == 3 else item,
        )
        for package in ("lightning.pytorch", "pytorch_lightning")
    ],
    internal_paths=(*(f"{name}/" for name in _PACKAGES), "lightning_utilities/", "torchmetrics/"),
)
