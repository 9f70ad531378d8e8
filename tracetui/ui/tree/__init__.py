"""The divergence tree: its rows, its cursor, and the keys that move it."""
