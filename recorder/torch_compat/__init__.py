"""The parts of a recording that turn off, each alone, where PyTorch lacks what they need."""
