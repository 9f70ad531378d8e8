"""The pictures of a comparison: steps in time, ranks by steps, layers by steps, and settings."""

from .fingerprint import FingerprintDiff
from .layer_map import LayerMap
from .rank_map import RankMap
from .timeline import StepChosen, Timeline

__all__ = ["FingerprintDiff", "LayerMap", "RankMap", "StepChosen", "Timeline"]
