"""The pictures of a comparison: steps in time, ranks by steps, and layers by steps."""
