"""The digest of a tensor: the same 64 bits on every device."""
