"""Views of a result, computed on demand: step trees, search, the timeline and the maps."""
