"""The Trainer of Hugging Face Transformers, which leaves loaders and optimizers to Accelerate."""

from . import Adapter

ADAPTER = Adapter(
    internal_paths=(
        "transformers/modeling_layers.py",
        "transformers/trainer",
        "transformers/utils/",
    )
)
