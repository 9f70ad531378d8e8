"""The pictures of a comparison: steps in time, ranks by steps, layers by steps, and settings."""
