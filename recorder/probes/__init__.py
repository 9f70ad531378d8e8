"""The hooks: one module for each thing that a training loop does."""
