"""Questions about a run that its fingerprint answers."""

from .guarantees import is_chosen_seed, uses_gpu

__all__ = ["is_chosen_seed", "uses_gpu"]
