"""The probes: each hooks one thing that a training loop does. wiring.py installs them."""
