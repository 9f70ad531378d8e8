"""The models and optimizers of a run: their names, and their state at each step's end."""
