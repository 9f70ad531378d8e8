"""What the recorder and the viewer must agree on: the guarantees, and what is a secret."""
