"""The `equivalent` guarantee: whether two runs differ by more than rounding, from sketches."""
