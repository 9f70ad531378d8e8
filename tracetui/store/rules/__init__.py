"""What the recorder and the viewer must agree on: guarantees, secrets and the code hash."""
