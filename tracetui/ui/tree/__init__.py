"""The tree of ranks, steps, layers and ops: its rows, its cursor and its widget."""
