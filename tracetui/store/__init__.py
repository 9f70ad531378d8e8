"""The trace format: the only code that knows the bytes."""
