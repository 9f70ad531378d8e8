"""Every private PyTorch name that the recorder uses, and what turns off without it."""
